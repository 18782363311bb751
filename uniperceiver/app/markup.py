"""Results as HTML. Every text passes through `text`, and every picture is a small copy inside the page."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from uniperceiver.errors import InputError
from uniperceiver.processing.media_files import is_video
from uniperceiver.processing.stills import thumbnail_url
from uniperceiver.search import Hit

STYLE = """
.up-text, .up-problem, .up-score span, .up-hits figcaption { overflow-wrap: anywhere; }
.up-text { font-size: 1.4em; }
.up-problem { border-left: 4px solid var(--error-border-color); padding: 4px 10px; }
.up-score { display: grid; grid-template-columns: 2fr 3fr 4em; gap: 12px; align-items: center; margin: 6px 0; }
.up-score progress { width: 100%; accent-color: var(--color-accent); }
.up-preview img { width: 100%; height: 300px; object-fit: contain; margin: 0; }
.up-hits { display: grid; grid-template-columns: repeat(auto-fill, minmax(150px, 1fr)); gap: 12px; }
.up-hits figure { margin: 0; font-size: 0.85em; }
.up-hits img { width: 100%; height: 130px; object-fit: contain; margin: 0; background: var(--neutral-100); }
.file-preview .download { display: none; }
"""


def text(value: str) -> str:
    """Beyond HTML's own characters, this escapes those of the templates that Gradio fills in the browser."""
    shown = "".join(each if each.isprintable() else repr(each)[1:-1] for each in value)
    return re.sub(r"""[&<>"'`${}\\]""", lambda match: f"&#{ord(match[0])};", shown)


def sentence(value: str) -> str:
    return f'<p class="up-text">{text(value)}</p>'


def problem(message: str) -> str:
    return f'<p class="up-problem" role="alert">{text(message)}</p>'


def scores(probabilities: Mapping[str, float], most: int = 10) -> str:
    return "".join(
        f'<div class="up-score"><span>{text(label)}</span><progress value="{share:.4f}"></progress>{share:.1%}</div>'
        for label, share in sorted(probabilities.items(), key=lambda item: -item[1])[:most]
    )


def preview(file: Path) -> str:
    return f'<div class="up-preview">{_picture(file, 640)}</div>'


def hits(found: Sequence[Hit], folder: Path) -> str:
    if not found:
        return problem("None of the indexed files is in the folder any more. Run `uniperceiver index` again.")
    figures = []
    for file, score in found:
        try:
            picture = _picture(file, 320)
        except InputError:
            picture = problem("This file can no longer be read.")
        name = text(file.relative_to(folder).as_posix()) + (" (clip)" if is_video(file) else "")
        figures.append(f"<figure>{picture}<figcaption><b>{score:.3f}</b> {name}</figcaption></figure>")
    return f'<div class="up-hits">{"".join(figures)}</div>'


def _picture(file: Path, side: int) -> str:
    return f'<img alt="{text(file.name)}" src="{thumbnail_url(file, side)}">'
