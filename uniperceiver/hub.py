"""Why the Hugging Face hub did not serve a model, in words that say what to do next."""

from collections.abc import Iterator

from uniperceiver.errors import InputError


def hub_error(name: str, error: BaseException) -> InputError:
    """For an error from fetching the hub id `name`, whether the hub client raised it or a library wrapped it."""
    return InputError(f"{name} is not a folder, and {_reason(name, list(_causes(error)))}")


def _reason(name: str, causes: list[BaseException]) -> str:
    from huggingface_hub import errors

    def among(kind: type[BaseException]) -> bool:
        return any(isinstance(each, kind) for each in causes)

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
