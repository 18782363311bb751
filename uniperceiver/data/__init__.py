"""Annotation readers, splits, and the order in which training sees samples."""

from uniperceiver.data.read import read_records
from uniperceiver.data.records import Need, Record, Source

__all__ = ["Record", "Source", "read_records"]
