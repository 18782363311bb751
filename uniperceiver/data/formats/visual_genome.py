"""Visual Genome's captions as the original Uni-Perceiver keeps them: `phrase` and `subset`, each keyed by image."""

from typing import Any

from uniperceiver.data.records import Need, Source
from uniperceiver.data.rows import Annotations, Row, as_text, as_texts, is_media_name


def read(source: Source, top: dict[str, Any], need: Need | None) -> Annotations | None:
    """None if the file's object, `top`, has another layout."""
    if not isinstance(top.get("phrase"), dict) or not isinstance(top.get("subset"), dict):
        return None
    rows = []
    for key, captions in top["phrase"].items():
        origin = f"{source.path}, key {key[:200]!r}"
        name = as_text(top["subset"].get(key), origin, "file") or key
        name, folder = (name, "") if is_media_name(name) or name == key else (f"{key}.jpg", name)
        rows.append(Row(origin, name, folder, id=key, captions=as_texts(captions, origin, "caption")))
    return Annotations("captions", rows, by_id=True)
