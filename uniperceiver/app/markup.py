"""Results as HTML. Every text passes through `text`, and every picture is a small copy inside the page."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from markupsafe import Markup, escape

from uniperceiver.errors import InputError
from uniperceiver.fields.confidence import DOUBTFUL, Extraction
from uniperceiver.fields.values import leaves
from uniperceiver.inference.results import doubts
from uniperceiver.inputs.media_files import is_video
from uniperceiver.inputs.pages import Page, pages_of
from uniperceiver.inputs.stills import thumbnail_url
from uniperceiver.printing import printable
from uniperceiver.search.searcher import Hits

OPEN_SCORES = 20
"""The scores after these are folded away."""

STYLE = """
.up-text, .up-problem, .up-score span, #hits figcaption, #preview figcaption { overflow-wrap: anywhere; }
.up-text { font-size: 1.4em; white-space: pre-wrap; }
.up-note { opacity: 0.75; }
.up-zone { display: grid; place-content: center; gap: 6px; min-height: 120px; padding: 12px; text-align: center;
           cursor: pointer; border: 2px dashed var(--border-color-primary); border-radius: 8px; }
.up-zone:focus-within { border-color: var(--color-accent); }
.up-zone input { opacity: 0; position: absolute; width: 1px; }
#upload [role=alert]:not(:empty) { border-left: 4px solid var(--color-accent); padding: 4px 10px; margin-top: 8px; }
#upload button { margin: 4px 4px 0 0; padding: 2px 8px; border: 1px solid var(--border-color-primary); }
#upload button[aria-pressed=true] { border-color: var(--color-accent); font-weight: 600; }
#dialogue .up-text { font-size: 1.1em; padding: 6px 12px; border-radius: 8px; }
#dialogue .up-said .up-text { margin-left: 15%; background: var(--color-accent-soft); }
#fields table { width: 100%; }
#fields :is(tr, td, th) { border-color: var(--border-color-primary); text-align: left; white-space: pre-wrap; }
#fields .up-doubtful { background: #f59e0b33; }
.up-problem { border-left: 4px solid var(--error-border-color); padding: 4px 10px; }
.up-score { display: grid; grid-template-columns: 2fr 3fr 4em; gap: 12px; align-items: center; margin: 6px 0; }
.up-score progress { width: 100%; height: 10px; appearance: none; background: var(--border-color-primary); }
.up-score progress::-webkit-progress-bar { background: none; }
.up-score progress::-webkit-progress-value { background: var(--color-accent); }
.up-score progress::-moz-progress-bar { background: var(--color-accent); }
#preview figure { margin: 0; text-align: center; }
#preview img { width: 100%; height: 480px; object-fit: contain; margin: 0; }
.up-hits { display: grid; grid-template-columns: repeat(auto-fill, minmax(140px, 1fr)); gap: 12px; }
.up-hits figure { margin: 0; font-size: 0.85em; }
.up-hits img { width: 100%; height: 130px; object-fit: contain; margin: 0; background: var(--neutral-100); }
"""


def text(value: str) -> Markup:
    """Beyond HTML's own characters, this escapes those of the templates that Gradio fills in the browser."""
    return Markup(re.sub(r"[`${}\\]", lambda match: f"&#{ord(match[0])};", str(escape(printable(value)))))


def sentence(value: str) -> Markup:
    return Markup('<p class="up-text">{}</p>').format(text(value)) + _notes(doubts(value))


def dialogue(turns: Sequence[str]) -> Markup:
    """The user's and the model's, in turn."""
    said = Markup('<div class="up-said">{}</div>')
    return Markup().join(sentence(each) if at % 2 else said.format(sentence(each)) for at, each in enumerate(turns))


def fields(result: Extraction) -> Markup:
    line, lines = Markup('<tr class="{}"><th>{}</th><td>{}</td><td>{:.0%}</td></tr>'), []
    for pointer, value in leaves(result.fields).items():
        shown, confidence = value if isinstance(value, str) else json.dumps(value), result.confidence[pointer]
        lines.append(line.format("up-doubtful" * (confidence < DOUBTFUL), text(pointer[1:]), text(shown), confidence))
    table = Markup("<table><tr><th>Field</th><th>Value</th><th>Confidence</th></tr>{}</table>")
    return table.format(Markup().join(lines)) + _notes(doubts(result))


def refusals(reasons: Mapping[str, str]) -> Markup:
    """By tab, why it is off."""
    titles = {reason: ", ".join(title for title in reasons if reasons[title] == reason) for reason in reasons.values()}
    lines = _notes([f"{names}: {reason}" for reason, names in titles.items()])
    return Markup("<details><summary>Why some tabs are off</summary>{}</details>").format(lines) if lines else lines


def _notes(notes: Sequence[str]) -> Markup:
    return Markup().join(Markup('<p class="up-note">{}</p>').format(text(note)) for note in notes)


def problem(message: str) -> Markup:
    return Markup('<p class="up-problem" role="alert">{}</p>').format(text(message))


def scores(probabilities: Mapping[str, float]) -> Markup:
    line = Markup('<div class="up-score"><span>{0}</span><progress value="{1:.4f}"></progress>{1:.1%}</div>')
    lines = [line.format(text(label), share) for label, share in sorted(probabilities.items(), key=lambda x: -x[1])]
    shown, rest = Markup().join(lines[:OPEN_SCORES]), lines[OPEN_SCORES:]
    folded = Markup("<details><summary>{:,} more</summary>{}</details>").format(len(rest), Markup().join(rest))
    return (shown + folded if rest else shown) + _notes(doubts(probabilities))


def preview(file: Path | None) -> Markup:
    if file is None:
        return Markup()
    pages = len(pages_of(file))
    return _figure(_picture(file, 1100), text(file.name + f", page 1 of {pages}" * (pages > 1)))


def hits(found: Hits, folder: Path) -> Markup:
    if not found:
        return problem("None of the indexed files is in the folder any more. Run `uniperceiver index` again.")
    figures = []
    for hit in found:
        file, score = hit
        try:
            picture = _picture(file, 320, hit.page)
        except InputError:
            picture = problem("This file can no longer be read.")
        name = file.relative_to(folder).as_posix() + (" (clip)" if is_video(file) else "")
        name += f", page {hit.page}" if hit.page else ""
        figures.append(_figure(picture, Markup("<b>{:.3f}</b> {}").format(score, text(name))))
    moved = f"Matches that are no longer in the folder: {found.missing:,}. Run `uniperceiver index` again."
    shown = Markup('<p>In {}</p>{}<div class="up-hits">{}</div>')
    return shown.format(text(str(folder.resolve())), problem(moved) if found.missing else "", Markup().join(figures))


def _figure(picture: Markup, caption: Markup) -> Markup:
    return Markup("<figure>{}<figcaption>{}</figcaption></figure>").format(picture, caption)


def _picture(file: Path, side: int, page: int | None = None) -> Markup:
    url = thumbnail_url(Page(file, page) if page else file, side)
    return Markup('<img alt="{}" src="{}">').format(text(file.name), url)
