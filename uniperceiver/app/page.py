"""What is on the page, and what its buttons do."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from uniperceiver.app import markup
from uniperceiver.errors import InputError
from uniperceiver.inference.predictor import Predictor
from uniperceiver.search import Searcher

RESULTS = 12
MAX_LABELS = 1000
UPLOAD_SECONDS = 3600
"""How long an upload is kept."""


def build_page(predictor: Predictor, searcher: Searcher | None, name: str, max_upload_mb: int) -> gr.Blocks:
    with gr.Blocks(title="uniperceiver", analytics_enabled=False, delete_cache=(600, UPLOAD_SECONDS)) as page:
        gr.HTML(f"<h1>uniperceiver</h1><p>{markup.text(name)}</p>")
        with gr.Row():
            with gr.Column(scale=1):
                upload = gr.File(label=f"Photo or clip, up to {max_upload_mb} MB", height=180, elem_id="upload")
                preview = gr.HTML(elem_id="preview")
            with gr.Column(scale=2):
                results = [tab(predictor, upload) for tab in (_caption_tab, _classify_tab, _ask_tab)]
                _search_tab(searcher, upload)
        # Results about the last file must not stand beside the next one.
        upload.change(lambda: [""] * len(results), None, results, api_visibility="private", show_progress="hidden")
        _connect([upload.change], lambda file: markup.preview(Path(file)) if file else "", [upload], preview)
    return page


def _caption_tab(predictor: Predictor, upload: gr.File) -> gr.HTML:
    with gr.Tab("Caption"):
        _note_if_untrained(predictor, "caption", "write captions")
        button, result = gr.Button("Write a caption", variant="primary"), _result("caption")
    _connect([button.click], lambda file: markup.sentence(predictor.caption(_given(file))[0]), [upload], result)
    return result


def _classify_tab(predictor: Predictor, upload: gr.File) -> gr.HTML:
    trained = predictor.model.config.card("classification").labels

    def classify(file: str | None, lines: str | None) -> str:
        labels = [line.strip() for line in (lines or "").splitlines() if line.strip()]
        if not labels and not trained:
            raise InputError("This model stores no class names, so type some labels.")
        if len(labels) > MAX_LABELS:
            raise InputError(f"There are {len(labels):,} labels, but the page takes at most {MAX_LABELS:,}.")
        return markup.scores(predictor.classify(_given(file), labels or None)[0])

    with gr.Tab("Classify"):
        _note_if_untrained(predictor, "classification", "classify")
        hint = "Leave empty for the classes that the model was trained on" if trained else "a dog\na cat"
        labels = gr.Textbox(label="Labels, one on each line", placeholder=hint, lines=3)
        button, result = gr.Button("Score the labels", variant="primary"), _result("scores")
    _connect([button.click], classify, [upload, labels], result)
    return result


def _ask_tab(predictor: Predictor, upload: gr.File) -> gr.HTML:
    def answer(file: str | None, question: str | None) -> str:
        if not question or not question.strip():
            raise InputError("Type a question first.")
        return markup.sentence(predictor.answer(_given(file), question)[0])

    with gr.Tab("Ask"):
        _note_if_untrained(predictor, "vqa", "answer questions")
        question = gr.Textbox(label="Question", max_lines=1)
        button, result = gr.Button("Answer", variant="primary"), _result("answer")
    _connect([button.click, question.submit], answer, [upload, question], result)
    return result


def _search_tab(searcher: Searcher | None, upload: gr.File) -> None:
    with gr.Tab("Search"):
        if searcher is None:
            gr.Markdown(
                "To search a folder, run `uniperceiver index MODEL FOLDER`, then start the app with `--index FOLDER`."
            )
            return
        _note_if_untrained(searcher.predictor, "retrieval", "match pictures with texts")
        query = gr.Textbox(label="What to look for", placeholder=f"among {len(searcher):,} files", max_lines=1)
        with gr.Row():
            by_text, by_example = gr.Button("Find by text", variant="primary"), gr.Button("Find files like the upload")
        result = _result("hits")
    _connect(
        [by_text.click, query.submit],
        lambda text: markup.hits(searcher.by_text(text or "", RESULTS), searcher.folder),
        [query],
        result,
    )
    _connect(
        [by_example.click],
        lambda file: markup.hits(searcher.by_example(_given(file), RESULTS), searcher.folder),
        [upload],
        result,
    )


def _result(name: str) -> gr.HTML:
    return gr.HTML(elem_id=name, min_height=60)


def _note_if_untrained(predictor: Predictor, kind: str, activity: str) -> None:
    tasks = predictor.model.config.tasks
    if tasks and all(card.kind != kind for card in tasks):
        gr.Markdown(f"This model was not trained to {activity}, so the result is zero-shot.")


def _given(file: str | None) -> Path:
    if not file:
        raise InputError("Drop in a photo or a clip first.")
    return Path(file)


def _connect(
    triggers: Sequence[Any], action: Callable[..., str], inputs: Sequence[gr.File | gr.Textbox], result: gr.HTML
) -> None:
    """Show what `action` returns, or the user's mistake. Gradio's own error messages would be read as markup."""

    def respond(*values: str | None) -> str:
        try:
            return action(*values)
        except InputError as error:
            message = str(error)
            for component, value in zip(inputs, values, strict=True):
                if value and isinstance(component, gr.File):  # Its place on the server means nothing to the user.
                    message = message.replace(value, Path(value).name)
            return markup.problem(message)

    # One queue for all, as a model serves one call at a time.
    gr.on(triggers, respond, inputs, result, api_visibility="private", concurrency_id="model", concurrency_limit=1)
