#!/usr/bin/env python3
"""The same as `uniperceiver eval --task caption`."""

import sys

from uniperceiver.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", "--task", "caption", *sys.argv[1:]]))
