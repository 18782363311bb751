"""What is on the page, and what its buttons do."""

from pathlib import Path

import gradio as gr
from markupsafe import Markup

from uniperceiver.app import markup
from uniperceiver.app.upload import Upload
from uniperceiver.errors import InputError
from uniperceiver.inference.abilities import caveat
from uniperceiver.inference.predictor import Predictor
from uniperceiver.search import Searcher

RESULTS = 12
MAX_LABELS = 1000
UPLOAD_SECONDS = 3600
"""How long an upload is kept."""


def build_page(
    predictor: Predictor, searcher: Searcher | None, name: str, uploads: Path, max_upload_mb: int
) -> gr.Blocks:
    expiry = (max(UPLOAD_SECONDS // 6, 1), UPLOAD_SECONDS)
    with gr.Blocks(title="uniperceiver", analytics_enabled=False, delete_cache=expiry) as page:
        gr.HTML(f"<h1>uniperceiver</h1><p>{markup.text(name)}</p>")
        with gr.Row():
            with gr.Column(scale=1):
                upload = Upload(uploads, max_upload_mb)
            with gr.Column(scale=2):
                results = [tab(predictor, upload) for tab in (_caption_tab, _classify_tab, _ask_tab)]
                upload.replaces([*results, _search_tab(searcher, upload)])
    return page


def _caption_tab(predictor: Predictor, upload: Upload) -> gr.HTML:
    config = predictor.model.config

    def caption(file: Path, prompt: str | None, task: str | None) -> Markup:
        return markup.sentence(predictor.caption(file, prompt=(prompt or "").strip() or None, task=task or None)[0])

    with gr.Tab("Caption"):
        task = _task_choice(predictor, "caption")
        follows = bool(config.chat) or any(card.prompt for card in config.tasks if card.kind == "caption")
        prompt = gr.Textbox(label="Prompt", placeholder="Leave empty for the task's own", max_lines=1, visible=follows)
        button, result = gr.Button("Write a caption", variant="primary"), _result("caption")
        upload.connect([button.click, prompt.submit], caption, [prompt, task], result)
    return result


def _classify_tab(predictor: Predictor, upload: Upload) -> gr.HTML:
    config = predictor.model.config

    def classify(file: Path, lines: str | None, task: str | None) -> Markup:
        labels = [line.strip() for line in (lines or "").splitlines() if line.strip()]
        if not labels and not config.card("classification", name=task or None).labels:
            raise InputError("This model stores no class names, so type some labels.")
        if len(labels) > MAX_LABELS:
            raise InputError(f"There are {len(labels):,} labels, but the page takes at most {MAX_LABELS:,}.")
        return markup.scores(predictor.classify(file, labels or None, task=task or None)[0])

    with gr.Tab("Classify"):
        task, trained = _task_choice(predictor, "classification"), config.cards("classification")[0].labels
        hint = "Leave empty for the classes that the model was trained on" if trained else "a dog\na cat, asleep"
        labels = gr.Textbox(label="Labels, one on each line", placeholder=hint, lines=3, max_lines=8)
        button, result = gr.Button("Score the labels", variant="primary"), _result("scores")
        upload.connect([button.click], classify, [labels, task], result)
    return result


def _ask_tab(predictor: Predictor, upload: Upload) -> gr.HTML:
    def answer(file: Path, question: str | None, task: str | None) -> Markup:
        if not question or not question.strip():
            raise InputError("Type a question first.")
        return markup.sentence(predictor.answer(file, question, task=task or None)[0])

    with gr.Tab("Ask"):
        task = _task_choice(predictor, "vqa")
        question = gr.Textbox(label="Question", max_lines=1)
        button, result = gr.Button("Answer", variant="primary"), _result("answer")
        upload.connect([button.click, question.submit], answer, [question, task], result)
    return result


def _search_tab(searcher: Searcher | None, upload: Upload) -> gr.HTML:
    if searcher is None:
        with gr.Tab("Search"):
            gr.Markdown("To search a folder, run `uniperceiver index MODEL FOLDER`, and start with `--index FOLDER`.")
            return _result("hits")

    def find(text: str | None) -> Markup:
        return markup.hits(searcher.by_text(text or "", RESULTS), searcher.folder)

    def find_like(file: Path) -> Markup:
        return markup.hits(searcher.by_example(file, RESULTS), searcher.folder)

    with gr.Tab("Search"):
        _note_if_untrained(searcher.predictor, "retrieval")
        query = gr.Textbox(label="What to look for", placeholder=f"among {len(searcher):,} files", max_lines=1)
        with gr.Row():
            by_text, by_example = gr.Button("Find by text", variant="primary"), gr.Button("Find files like the upload")
        result = _result("hits")
        upload.connect([by_text.click, query.submit], find, [query], result, about_file=False)
        upload.connect([by_example.click], find_like, [], result)
    return result


def _result(name: str) -> gr.HTML:
    return gr.HTML(elem_id=name, min_height=80)


def _task_choice(predictor: Predictor, kind: str) -> gr.Dropdown:
    """Shown where the model has several tasks of this kind. Its value is a task's name, or "" for the default."""
    _note_if_untrained(predictor, kind)
    names = [card.name for card in predictor.model.config.tasks if card.kind == kind]
    choices = [("The default for the file", ""), *((name, name) for name in names)]
    return gr.Dropdown(choices, value="", label="Trained task", filterable=False, visible=len(names) > 1)


def _note_if_untrained(predictor: Predictor, kind: str) -> None:
    try:
        note = caveat(predictor.model.config, kind)
    except InputError as refusal:
        note = str(refusal)
    if note:
        gr.HTML(str(markup.text(note)))
