"""The file that the page is about, and the calls whose results belong to it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from uniperceiver.app import markup
from uniperceiver.errors import InputError
from uniperceiver.search.folders import is_inside

# These run in the browser. They work while the server is busy or away, and only there is the newest file known.
_TAKE = "(file, ...results) => [null, file.path, ...results.map(() => '')]"
_SHOW = "(reply, upload, shown) => [null, upload].includes(reply.upload) ? reply.html : shown"


class Upload:
    """A drop zone with a preview. The zone is emptied after each file, as Gradio ignores a drop on a full one."""

    def __init__(self, folder: Path, max_upload_mb: int) -> None:
        self._folder = folder
        self._zone = gr.File(label=f"Photo or clip, up to {max_upload_mb} MB", height=170, elem_id="upload")
        self._path = gr.Textbox(visible=False)
        self._preview = gr.HTML(elem_id="preview", min_height=60)

    def replaces(self, results: Sequence[gr.HTML]) -> None:
        """Let each new file clear these results, and show its preview."""
        cleared = [self._preview, *results]
        taken = self._zone.upload(None, [self._zone, *cleared], [self._zone, self._path, *cleared], js=_TAKE)
        self.connect([taken.then], markup.preview, [], self._preview, queue="preview")

    def connect(
        self,
        triggers: Sequence[Callable[..., Any]],
        action: Callable[..., Markup],
        inputs: Sequence[gr.Textbox | gr.Dropdown],
        result: gr.HTML,
        *,
        about_file: bool = True,
        queue: str = "model",
    ) -> None:
        """Show what `action` returns for the file, if it is `about_file`, and `inputs`. A queue runs one at a time."""

        def respond(path: str | None, *values: str | None) -> dict[str, str | None]:
            try:
                html = action(self._file(path), *values) if about_file else action(*values)
            except InputError as error:  # Gradio's own error messages would be read as markup.
                # The file's place on the server means nothing to the user.
                html = markup.problem(str(error).replace(path, Path(path).name) if path else str(error))
            return {"upload": path if about_file else None, "html": str(html)}

        reply = gr.JSON(visible=False)
        for trigger in triggers:
            answered = trigger(
                respond,
                [self._path, *inputs],
                reply,
                api_visibility="private",
                concurrency_id=queue,
                concurrency_limit=1,
                trigger_mode="always_last",
                show_progress_on=result,
            )
            answered.success(None, [reply, self._path, result], result, js=_SHOW)

    def _file(self, path: str | None) -> Path:
        if not path:
            raise InputError("Drop in a photo or a clip first.")
        # The client names the file. After a restart, an open page still names one in the old folder.
        if "\0" in path or not is_inside(path, self._folder) or not Path(path).is_file():
            raise InputError("The app no longer has this file. Upload it again.")
        return Path(path)
