"""Annotation readers, splits, and the order in which training sees samples."""
