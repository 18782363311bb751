"""What is on the page, and what its buttons do."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from uniperceiver.app import markup
from uniperceiver.app.upload import Upload, clear_on
from uniperceiver.errors import InputError
from uniperceiver.fields.schema import schema_of_texts
from uniperceiver.inference.abilities import caveat, require_chat
from uniperceiver.inference.predictor import Predictor
from uniperceiver.model import BASE, ModelConfig
from uniperceiver.search import Searcher

RESULTS = 12
MAX_LABELS = 1000
UPLOAD_SECONDS = 3600
"""How long an upload is kept."""

_KINDS = {
    "Caption": "caption",
    "Classify": "classification",
    "Ask": "vqa",
    "Chat": "vqa",
    "Fields": "fields",
    "Search": "retrieval",
}
_NO_INDEX = "To search a folder, run `uniperceiver index MODEL FOLDER`, and start with `--index FOLDER`."

Results = list[gr.HTML | gr.Textbox]
"""What a tab shows of one file and one task."""


def build_page(
    predictor: Predictor, searcher: Searcher | None, name: str, uploads: Path, max_upload_mb: int
) -> gr.Blocks:
    config, expiry = predictor.model.config, (max(UPLOAD_SECONDS // 6, 1), UPLOAD_SECONDS)
    tabs = {"Caption": _caption, "Classify": _classify, "Ask": _ask, "Chat": _chat, "Fields": _fields}
    refusals = {title: reason for title in _KINDS if (reason := _refusal(config, title, searcher))}
    results: Results = []
    with gr.Blocks(title="uniperceiver", analytics_enabled=False, delete_cache=expiry) as page:
        gr.HTML(f"<h1>uniperceiver</h1><p>{markup.text(name)}</p>")
        with gr.Row():
            with gr.Column(scale=1):
                upload = Upload(uploads, max_upload_mb)
            with gr.Column(scale=2):
                with gr.Tabs(selected=_first_tab(config, [title for title in _KINDS if title not in refusals])):
                    for title, kind in _KINDS.items():
                        with gr.Tab(title, id=title, interactive=title not in refusals):
                            if title in refusals:
                                continue
                            if note := caveat(config, kind):
                                gr.HTML(str(markup.text(note)))
                            if title in tabs:
                                task = _task_choice(config, kind)
                                results += (own := tabs[title](predictor, upload, task))
                                clear_on(task.change, own)
                            elif searcher is not None:
                                results += _search(searcher, upload)
                gr.HTML(str(markup.refusals(refusals)), elem_id="refusals")
        upload.replaces(results)
    return page


def _refusal(config: ModelConfig, title: str, searcher: Searcher | None) -> str | None:
    try:
        require_chat(config) if title in ("Chat", "Fields") else caveat(config, _KINDS[title])
    except InputError as refusal:
        return str(refusal)
    return _NO_INDEX if title == "Search" and searcher is None else None


def _first_tab(config: ModelConfig, served: Sequence[str]) -> str | None:
    """That of a task which the model was taught, or else of one that it came with."""
    taught, known = {x.kind for x in config.tasks if x.name != BASE}, {x.kind for x in config.tasks}
    return min(served, key=lambda title: (_KINDS[title] not in taught, _KINDS[title] not in known), default=None)


def _caption(predictor: Predictor, upload: Upload, task: gr.Dropdown) -> Results:
    config = predictor.model.config

    def caption(file: Path, prompt: str, task: str | None) -> Markup:
        return markup.sentence(predictor.caption(file, prompt=prompt.strip() or None, task=task)[0])

    follows = bool(config.chat) or any(card.prompt for card in config.tasks if card.kind == "caption")
    prompt = gr.Textbox(label="Prompt", placeholder="Leave empty for the task's own", max_lines=1, visible=follows)
    button, result = gr.Button("Write a caption", variant="primary"), _result("caption")
    upload.connect([button.click, prompt.submit], caption, [prompt], [result], task)
    return [result]


def _classify(predictor: Predictor, upload: Upload, task: gr.Dropdown) -> Results:
    config = predictor.model.config

    def classify(file: Path, lines: str, task: str | None) -> Markup:
        labels = _names(lines)
        if not labels and not config.card("classification", name=task).labels:
            raise InputError("This model stores no class names, so type some labels.")
        if len(labels) == 1:
            raise InputError(
                "That is one label, which would score 100% for any picture. Type two or more, each on a line of its "
                "own. Commas do not separate them."
            )
        return markup.scores(predictor.classify(file, labels or None, task=task)[0])

    trained = config.cards("classification")[0].labels
    hint = "Leave empty for the classes that the model was trained on" if trained else "a dog\na cat, asleep"
    labels = gr.Textbox(label="Labels, one on each line", placeholder=hint, lines=3, max_lines=8)
    button, result = gr.Button("Score the labels", variant="primary"), _result("scores")
    upload.connect([button.click], classify, [labels], [result], task)
    return [result]


def _ask(predictor: Predictor, upload: Upload, task: gr.Dropdown) -> Results:
    def answer(file: Path, question: str, task: str | None) -> Markup:
        if not question.strip():
            raise InputError("Type a question first.")
        return markup.sentence(predictor.answer(file, question, task=task)[0])

    question = gr.Textbox(label="Question", max_lines=1)
    button, result = gr.Button("Answer", variant="primary"), _result("answer")
    upload.connect([button.click, question.submit], answer, [question], [result], task)
    return [result]


def _chat(predictor: Predictor, upload: Upload, task: gr.Dropdown) -> Results:
    def reply(file: Path | None, text: str, earlier: str, task: str | None) -> tuple[str, ...]:
        """The dialogue as it is shown, its turns as JSON, and an empty box for the next."""
        turns = json.loads(earlier or "[]")
        if not text.strip():
            return (markup.dialogue(turns),)
        messages: list[dict[str, Any]] = [
            {"role": "assistant" if at % 2 else "user", "content": [{"type": "text", "text": each}]}
            for at, each in enumerate([*turns, text])
        ]
        messages[0]["content"][:0] = [{"type": "image", "image": file}] if file else []
        turns += [text, predictor.chat(messages, task=task)]
        return markup.dialogue(turns), json.dumps(turns), ""

    result, turns = _result("dialogue"), gr.Textbox(visible=False)
    message = gr.Textbox(label="Message", placeholder="About the file, or about anything", max_lines=6)
    with gr.Row():
        send, anew = gr.Button("Send", variant="primary"), gr.Button("Start anew")
    outputs: Results = [result, turns, message]
    upload.connect([send.click, message.submit], reply, [message, turns], outputs, task, needs_file=False)
    clear_on(anew.click, [result, turns])
    return [result, turns]


def _fields(predictor: Predictor, upload: Upload, task: gr.Dropdown) -> Results:
    taught = {card.name for card in predictor.model.config.tasks if card.schema}

    def extract(file: Path, lines: str, task: str | None) -> Markup:
        if not (names := _names(lines)) and not (task in taught if task else taught):
            raise InputError("This model has been taught no fields, so type their names.")
        return markup.fields(predictor.extract(file, schema_of_texts(names) if names else None, task=task)[0])

    hint = "Leave empty for the fields that the model was taught" if taught else "date\ntotal"
    names = gr.Textbox(label="Fields, one on each line", placeholder=hint, lines=2, max_lines=8)
    button, result = gr.Button("Read the fields", variant="primary"), _result("fields")
    upload.connect([button.click], extract, [names], [result], task)
    return [result]


def _search(searcher: Searcher, upload: Upload) -> Results:
    def find(text: str) -> Markup:
        return markup.hits(searcher.by_text(text, RESULTS), searcher.folder)

    def find_like(file: Path) -> Markup:
        return markup.hits(searcher.by_example(file, RESULTS), searcher.folder)

    query = gr.Textbox(label="What to look for", placeholder=f"among {len(searcher):,} files", max_lines=1)
    with gr.Row():
        by_text, by_example = gr.Button("Find by text", variant="primary"), gr.Button("Find files like the upload")
    result = _result("hits")
    upload.connect([by_text.click, query.submit], find, [query], [result], about_file=False)
    upload.connect([by_example.click], find_like, [], [result])
    return [result]


def _result(name: str) -> gr.HTML:
    return gr.HTML(elem_id=name, min_height=80)


def _names(lines: str) -> list[str]:
    names = list(dict.fromkeys(filter(None, map(str.strip, lines.splitlines()))))
    if len(names) > MAX_LABELS:
        raise InputError(f"There are {len(names):,} lines, but the page takes at most {MAX_LABELS:,}.")
    return names


def _task_choice(config: ModelConfig, kind: str) -> gr.Dropdown:
    """Shown where there are several ways to do this kind of task. Its value is a task's name, or "" for the default."""
    names = dict.fromkeys(card.name for card in config.tasks if card.kind == kind or card.name == BASE)
    choices = [(f"{name}: the model as it came, untaught" if name == BASE else name, name) for name in names]
    choices.insert(0, ("The default for the file", ""))
    return gr.Dropdown(choices, value="", label="Trained task", filterable=False, visible=len(names) > 1)
