"""HTML pages that need no other file and run no script. Every string is escaped unless it is `Markup`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from markupsafe import Markup

from uniperceiver.errors import InputError
from uniperceiver.files import write_text

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1180px; margin: 0 auto;
       padding: 16px 24px 48px; overflow-wrap: anywhere; }
h2 { margin-top: 36px; border-bottom: 1px solid #d9dee5; padding-bottom: 4px; }
h3 { margin: 22px 0 6px; font-size: 16px; }
p { max-width: 800px; }
table { border-collapse: collapse; }
th, td { text-align: left; vertical-align: top; padding: 3px 20px 3px 0; border-bottom: 1px solid #edf0f4; }
th, td:first-child { white-space: nowrap; }
figure { margin: 0; max-width: 100%; overflow-x: auto; }
figcaption { font-weight: 600; font-size: 14px; }
svg { display: block; font-size: 11px; fill: currentColor; }
pre { background: #f5f7fa; padding: 12px; overflow-x: auto; }
.row { display: flex; flex-wrap: wrap; gap: 18px; margin: 10px 0; }
.legend { font-size: 12px; max-width: 370px; }
.legend span { margin-right: 10px; display: inline-block; }
.sample { width: 274px; font-size: 13px; }
.sample td { padding-right: 8px; white-space: pre-wrap; }
.sample td:first-child { color: #5f6b7a; width: 7.5em; min-width: 0; white-space: normal; }
.sample img { width: 100%; max-height: 480px; object-fit: contain; object-position: left; cursor: zoom-in; }
.sample input { position: absolute; opacity: 0; }
.sample :focus-visible + div { outline: auto; }
.sample:has(:checked) { width: 100%; display: flex; flex-wrap: wrap; gap: 18px; align-items: start; }
.sample:has(:checked) label { width: min(760px, 100%); }
.sample:has(:checked) table { width: 380px; position: sticky; top: 8px; font-size: 15px; }
.sample :checked + div img { max-height: none; cursor: zoom-out; }
.wrong { color: #be2319; }
.heat :is(th, td) { font: 11px/1.6 system-ui; padding: 1px 5px; min-width: 1.4em; border: 1px solid #fff;
                    text-align: right; vertical-align: bottom; white-space: nowrap; }
.upright span { writing-mode: vertical-rl; }
.faint { color: #5f6b7a; }
.curves { max-width: 100%; height: auto; }
.note { background: #fff6e0; padding: 8px 12px; }
@media (max-width: 600px) {
  body { padding: 8px 12px 32px; }
  th, td { padding-right: 8px; }
  th, td:first-child { white-space: normal; }
  td:first-child:nth-last-child(2) { min-width: 8.5em; }
  h1 { font-size: 20px; }
}
"""


def tag(name: str, content: str | Iterable[str] = "", attributes: Mapping[str, object] | None = None) -> Markup:
    written = Markup().join(Markup(' {}="{}"').format(*each) for each in (attributes or {}).items())
    inside = Markup().join([content] if isinstance(content, str) else content)
    return Markup("<{0}{1}>" if name in ("img", "input", "meta") else "<{0}{1}>{2}</{0}>").format(name, written, inside)


def row(figures: Iterable[str]) -> Markup:
    """Side by side, on as many lines as they need."""
    return tag("div", figures, {"class": "row"})


def note(text: str) -> Markup:
    return tag("p", text, {"class": "note"})


def table(rows: Iterable[Sequence[str]], heading: Sequence[str] = ()) -> Markup:
    lines = [tag("tr", (tag("td", cell) for cell in cells)) for cells in rows]
    return tag("table", [tag("tr", (tag("th", cell) for cell in heading)), *lines] if heading else lines)


def check_page_name(path: Path) -> None:
    """A slip in the name must not replace a config, a photo or weights."""
    if path.suffix.lower() != ".html" or path.is_dir():
        raise InputError(f"{path} cannot be the page: name a file that ends in .html.")


def write_page(path: Path, title: str, body: Iterable[str]) -> None:
    head = [
        tag("meta", "", {"charset": "utf-8"}),
        tag("meta", "", {"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        tag("meta", "", {"name": "viewport", "content": "width=device-width, initial-scale=1"}),
        tag("title", title),
        tag("style", Markup(_STYLE)),
    ]
    page = tag("html", [tag("head", head), tag("body", [tag("h1", title), *body])], {"lang": "en"})
    write_text(path, f"<!DOCTYPE html>\n{page}\n")
