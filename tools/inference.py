#!/usr/bin/env python3
"""Predict with a model. Without a command, as in `inference.py MODEL FILE`, it captions."""

import sys

from uniperceiver.cli import main

COMMANDS = ("caption", "classify", "match", "answer", "chat", "classify-text", "fill")

if __name__ == "__main__":
    arguments = sys.argv[1:] or ["--help"]
    named = arguments[0] in (*COMMANDS, "-h", "--help")
    sys.exit(main(arguments if named else ["caption", *arguments]))
