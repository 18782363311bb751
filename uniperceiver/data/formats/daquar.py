"""DAQUAR: a question that names its image, then its answer on the next line."""

import re
from pathlib import Path

from uniperceiver.data.rows import Annotations, Row
from uniperceiver.errors import InputError
from uniperceiver.textfiles import numbered_lines

QUESTION = re.compile(r"(.*?)(?: (?:in|on|of)(?: the| this)?)? (image\d+) ?\?\s*")


def read(path: Path, text: str) -> Annotations:
    rows, lines = [], numbered_lines(path, text)
    for number, line in lines:
        origin, image, answer = f"{path}, line {number}", re.search(r"\bimage\d+\b", line), next(lines, None)
        if not image or not answer or QUESTION.fullmatch(answer[1][:5000]):
            raise InputError(f"{origin}: expected a question about an image, then its answer on the next line.")
        question = match[1] + "?" if (match := QUESTION.fullmatch(line)) else line
        rows.append(Row(origin, image[0], question=question.strip(), answers=(answer[1].strip(),)))
    return Annotations("question", rows)
