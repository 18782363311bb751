"""A module for each format of annotations. Its `read` turns a path into rows; `data/sources.py` picks the module."""
