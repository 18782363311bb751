"""All that is fetched from the Hugging Face hub, and why it was not served, in words that say what to do next."""

import errno
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any

from uniperceiver.errors import InputError

HubOptions = Mapping[str, Any]
"""Arguments of `snapshot_download`, such as `token`, `cache_dir` and `local_files_only`."""
NO_OPTIONS: HubOptions = MappingProxyType({})


def download(name: str, patterns: Sequence[str], options: HubOptions = NO_OPTIONS, *, quiet: bool = False) -> Path:
    """The folder, named by its commit, with those files of `id` or `id@revision` that match `patterns`."""
    from huggingface_hub import snapshot_download, utils

    hub_id, _, revision = name.partition("@")
    options = {**options, "revision": revision} if revision else options
    try:
        with utils.disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(hub_id, allow_patterns=list(patterns), **options))
    except Exception as error:  # The hub client's errors have no common base.
        raise hub_error(hub_id, error) from error


def check_absent(hub_id: str, commit: str, filename: str, options: HubOptions) -> None:
    """Offline, a snapshot is whatever was fetched before. Refuse unless the cache knows that there is no such file."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    try:  # With this listing, `snapshot_download` has checked that nothing is missing.
        get_cached_repo_tree(hub_id, revision=commit, cache_dir=options.get("cache_dir"))
    except errors.CachedRepoTreeNotFoundError as error:
        if try_to_load_from_cache(hub_id, filename, options.get("cache_dir"), commit) is None:
            raise InputError(
                f"The cache of downloads holds only part of {hub_id}, without {filename}. Run this once online."
            ) from error


def hub_error(name: str, error: BaseException) -> InputError:
    """For an error from fetching the hub id `name`, whether the hub client raised it or a library wrapped it."""
    return InputError(f"{name} is not a folder, and {_reason(name, list(_causes(error)))}")


def _reason(name: str, causes: list[BaseException]) -> str:
    from huggingface_hub import errors

    def among(kind: type[BaseException]) -> bool:
        return any(isinstance(each, kind) for each in causes)

    if any(isinstance(each, OSError) and each.errno in (errno.EACCES, errno.EROFS) for each in causes):
        return "the cache of downloads cannot be written. Set HF_HOME to a folder that can."
    answer = next((each for each in causes if isinstance(each, errors.HfHubHTTPError)), None)
    if among(errors.GatedRepoError):  # It is a kind of RepositoryNotFoundError, so it comes first.
        return (
            f"the model of that name is gated. Ask for access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if among(errors.RepositoryNotFoundError):
        return "the hub has no such model. Check the spelling or, if it is private, run `hf auth login`."
    if among(errors.RevisionNotFoundError):
        return "the model of that name has no such branch, tag or commit."
    if among(errors.HFValidationError):
        return "not a Hugging Face id, which looks like owner/name."
    if answer is not None and answer.response.status_code == 401:
        return "the hub did not accept your token. Run `hf auth login` again, or correct HF_TOKEN."
    if answer is not None:
        status, said = answer.response.status_code, answer.server_message or answer.response.reason_phrase
        later = " Try again later." if status == 429 or status >= 500 else ""
        return f"the hub answered {status}: {' '.join(said.split()).rstrip('.')}.{later}"
    if among(errors.OfflineModeIsEnabled):
        return "it is not in the cache of downloads. Unset HF_HUB_OFFLINE to fetch it."
    if among(errors.LocalEntryNotFoundError):
        # With no cause, the client was told not to ask.
        asked = not isinstance(causes[-1], errors.LocalEntryNotFoundError)
        return "it is not in the cache of downloads" + (
            ". The hub cannot be reached: check the network, or give a folder that holds the model." if asked else "."
        )
    return f"it could not be fetched: {' '.join(str(causes[0]).split()) or type(causes[0]).__name__}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
