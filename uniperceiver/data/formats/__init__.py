"""A module for each format of annotations. Its `read` turns a path into rows; `FORMATS` in `sources.py` picks it."""
