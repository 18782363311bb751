"""Showing other people's text, in a terminal or on a page."""

import re

# Control characters but tabs and line breaks, the bytes of a name that is not UTF-8, and what reverses a line.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With an escape for each character that would steer the display, rather than be shown on it."""
    return _STEERING.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
