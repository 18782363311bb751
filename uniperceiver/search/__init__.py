"""Indexing a folder of photos and clips, and finding them by text or by example."""

from uniperceiver.search.searcher import Hit, Searcher
from uniperceiver.search.update import update_index

__all__ = ["Hit", "Searcher", "update_index"]
