#!/usr/bin/env python3
"""The same as `uniperceiver caption`, or as `classify`, `match` or `answer` if that word comes first."""

import sys

from uniperceiver.cli import main

if __name__ == "__main__":
    named = sys.argv[1:2] in (["caption"], ["classify"], ["match"], ["answer"], ["classify-text"], ["fill"])
    sys.exit(main(sys.argv[1:] if named else ["caption", *sys.argv[1:]]))
