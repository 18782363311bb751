#!/usr/bin/env python3
"""The same as `uniperceiver train`."""

import sys

from uniperceiver.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
