"""Results as HTML. Every text passes through `text`, and every picture is a small copy inside the page."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from markupsafe import Markup, escape

from uniperceiver.errors import InputError
from uniperceiver.inputs.media_files import is_video
from uniperceiver.inputs.pages import Page
from uniperceiver.inputs.stills import thumbnail_url
from uniperceiver.search import Hit

OPEN_SCORES = 20
"""The scores after these are folded away."""

STYLE = """
.up-text, .up-problem, .up-score span, #hits figcaption, #preview figcaption { overflow-wrap: anywhere; }
.up-text { font-size: 1.4em; }
.up-problem { border-left: 4px solid var(--error-border-color); padding: 4px 10px; }
.up-score { display: grid; grid-template-columns: 2fr 3fr 4em; gap: 12px; align-items: center; margin: 6px 0; }
.up-score progress { width: 100%; height: 10px; appearance: none; background: var(--border-color-primary); }
.up-score progress::-webkit-progress-bar { background: none; }
.up-score progress::-webkit-progress-value { background: var(--color-accent); }
.up-score progress::-moz-progress-bar { background: var(--color-accent); }
#preview figure { margin: 0; text-align: center; }
#preview img { width: 100%; height: 300px; object-fit: contain; margin: 0; }
.up-hits { display: grid; grid-template-columns: repeat(auto-fill, minmax(140px, 1fr)); gap: 12px; }
.up-hits figure { margin: 0; font-size: 0.85em; }
.up-hits img { width: 100%; height: 130px; object-fit: contain; margin: 0; background: var(--neutral-100); }
"""


def text(value: str) -> Markup:
    """Beyond HTML's own characters, this escapes those of the templates that Gradio fills in the browser."""
    shown = "".join(each if each.isprintable() else repr(each)[1:-1] for each in value)
    return Markup(re.sub(r"[`${}\\]", lambda match: f"&#{ord(match[0])};", str(escape(shown))))


def sentence(value: str) -> Markup:
    return Markup('<p class="up-text">{}</p>').format(text(value))


def problem(message: str) -> Markup:
    return Markup('<p class="up-problem" role="alert">{}</p>').format(text(message))


def scores(probabilities: Mapping[str, float]) -> Markup:
    line = Markup('<div class="up-score"><span>{0}</span><progress value="{1:.4f}"></progress>{1:.1%}</div>')
    lines = [line.format(text(label), share) for label, share in sorted(probabilities.items(), key=lambda x: -x[1])]
    shown, rest = Markup().join(lines[:OPEN_SCORES]), lines[OPEN_SCORES:]
    folded = Markup("<details><summary>{:,} more</summary>{}</details>").format(len(rest), Markup().join(rest))
    return shown + folded if rest else shown


def preview(file: Path) -> Markup:
    return _figure(_picture(file, 640), text(file.name))


def hits(found: Sequence[Hit], folder: Path) -> Markup:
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
    return Markup('<p>In {}</p><div class="up-hits">{}</div>').format(text(str(folder)), Markup().join(figures))


def _figure(picture: Markup, caption: Markup) -> Markup:
    return Markup("<figure>{}<figcaption>{}</figcaption></figure>").format(picture, caption)


def _picture(file: Path, side: int, page: int | None = None) -> Markup:
    url = thumbnail_url(Page(file, page) if page else file, side)
    return Markup('<img alt="{}" src="{}">').format(text(file.name), url)
