"""GLUE's TSV files without their header. With it they are ordinary tables."""

import re
from itertools import islice
from pathlib import Path

from uniperceiver.data.columns import Columns
from uniperceiver.data.formats import csv, grid
from uniperceiver.data.rows import Annotations, is_media_name

_LABEL = re.compile(r"\s*(-?\d+|entailment|not_entailment|neutral|contradiction)\s*")
# Width of a row: the positions of its sentences and its label. RTE and QNLI, MRPC, QQP, MNLI's train and dev.
_LAYOUTS = {3: ([0, 1], 2), 4: ([1, 2], 3), 5: ([3, 4], 0), 6: ([3, 4], 5), 12: ([8, 9], 11), 16: ([8, 9], 15)}


def read(path: Path, text: str) -> Annotations | None:
    """None unless the first rows have one of its layouts."""
    head = [cells for _, cells in islice(csv.split_rows(path, text, "\t", quoted=False), 50)]
    width = len(head[0]) if head else 0
    if head and any(is_media_name(cell) and (width < 4 or " " not in cell) for cell in head[0]):
        return None
    layouts = [([0], 1), ([1], 0)] if width == 2 else [_LAYOUTS[width]] if width in _LAYOUTS else []
    if width == 4 and head[0][2] in ("", "*", "?", "??", "*?", "?*"):  # CoLA, with its authors' marks.
        layouts = [([3], 1)]
    elif width == 3 and all(cells[0].isdigit() for cells in head):
        layouts = [([1], 2), ([1, 2], 0)]
    for texts, label in layouts:
        if all(_LABEL.fullmatch(cells[label]) for cells in head if len(cells) == width):
            names = ["sentence" if at in texts else "label" if at == label else "other" for at in range(width)]
            header = grid.Header(0, names, Columns("labelled_text", {"texts": texts, "label": [label]}))
            return grid.read(path, f"{path}, line", csv.split_rows(path, text, "\t", quoted=False), header)
    return None
