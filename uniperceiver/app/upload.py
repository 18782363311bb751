"""The file that the page is about, and the calls whose results belong to it."""

import time
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from uniperceiver.app import markup
from uniperceiver.errors import InputError
from uniperceiver.search.folders import is_inside

_ZONE = """<label class="up-zone" data-megabytes="{0}">Drop photos, documents or clips, or click to choose.
<small>Up to {0} MB each</small><input type="file" multiple></label><p role="alert"></p><div class="up-files"></div>"""
# These run in the browser. They work while the server is busy or away, and only there is the newest file known.
_TAKE = "(...shown) => [document.querySelector('.up-zone').dataset.upload, ...shown.map(() => '')]"
_CLEAR = "(...shown) => shown.length > 1 ? shown.map(() => '') : ''"
_SHOW = """(reply, upload, task, ...shown) => {
    const isCurrent = [null, upload].includes(reply.upload) && reply.task === task;
    const values = shown.map((old, at) => isCurrent ? reply.values[at] ?? old : old);
    return values.length > 1 ? values : values[0];
}"""
_REPEAT_SECONDS = 1


class Upload:
    """A drop zone with a preview."""

    def __init__(self, folder: Path, max_upload_mb: int) -> None:
        self._folder = folder
        script = (files(__package__) / "drop.js").read_text(encoding="utf-8")
        self._zone = gr.HTML(_ZONE.format(max_upload_mb), js_on_load=script, elem_id="upload")
        self._path, self._no_task = gr.Textbox("", visible=False), gr.Textbox("", visible=False)
        self._preview = gr.HTML(elem_id="preview", min_height=60)

    def replaces(self, results: Sequence[gr.HTML | gr.Textbox]) -> None:
        """Let each new file clear these results, and show its preview."""
        cleared = [self._preview, *results]
        taken = self._zone.upload(None, cleared, [self._path, *cleared], js=_TAKE)
        self.connect([taken.then], markup.preview, [], [self._preview], needs_file=False, queue="preview")

    def connect(
        self,
        triggers: Sequence[Callable[..., Any]],
        action: Callable[..., Markup | tuple[str, ...]],
        inputs: Sequence[gr.Textbox],
        outputs: Sequence[gr.HTML | gr.Textbox],
        task: gr.Dropdown | None = None,
        *,
        about_file: bool = True,
        needs_file: bool = True,
        queue: str = "model",
    ) -> None:
        """Fill `outputs` with what `action` returns for the file, if it is `about_file`, for `inputs` and for `task`.

        A mistake is shown in the first output. A queue runs one call at a time.
        """
        last: tuple[object, float, list[str]] = (None, 0.0, [])

        def attempt(path: str, arguments: list[str | None]) -> list[str]:
            try:
                file = [self._file(path) if path or needs_file else None] if about_file else []
                found = action(*file, *arguments)
            except InputError as error:  # Gradio's own error messages would be read as markup.
                # The file's place on the server means nothing to the user.
                found = markup.problem(str(error).replace(path, Path(path).name) if path else str(error))
            return list(map(str, found if isinstance(found, tuple) else [found]))

        def respond(request: gr.Request, path: str, name: str, *texts: str | None) -> dict[str, object]:
            nonlocal last
            # A press that comes while a call runs is sent as soon as that ends, as the second of a double click is.
            asked = request.session_hash, path, name, texts
            if asked != last[0] or time.monotonic() - last[1] > _REPEAT_SECONDS:
                values = attempt(path, [*(each or "" for each in texts), *([name or None] if task else [])])
                last = asked, time.monotonic(), values
            return {"upload": path if about_file else None, "task": name, "values": last[2]}

        reply, about = gr.JSON(visible=False), [self._path, task or self._no_task]
        for trigger in triggers:
            answered = trigger(
                respond,
                [*about, *inputs],
                reply,
                api_visibility="private",
                concurrency_id=queue,
                concurrency_limit=1,
                trigger_mode="always_last",
                show_progress_on=outputs[0],
            )
            answered.success(None, [reply, *about, *outputs], outputs, js=_SHOW)

    def _file(self, path: str | None) -> Path:
        if not path:
            raise InputError("Drop in a photo or a clip first.")
        # The client names the file. After a restart, an open page still names one in the old folder.
        if "\0" in path or not is_inside(path, self._folder) or not Path(path).is_file():
            raise InputError("The app no longer has this file. Upload it again.")
        return Path(path)


def clear_on(trigger: Callable[..., Any], outputs: Sequence[gr.HTML | gr.Textbox]) -> None:
    trigger(None, outputs, outputs, js=_CLEAR)
