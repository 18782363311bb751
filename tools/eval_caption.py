#!/usr/bin/env python3
"""The same as `uniperceiver eval --task caption`."""

import sys

from uniperceiver.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]], preset={"task": "caption"}))
