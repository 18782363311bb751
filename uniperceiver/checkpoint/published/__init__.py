"""Readers for the files published with the original Uni-Perceiver: checkpoints, label sets and the BPE merges."""

from uniperceiver.checkpoint.published.labels import read_label_set
from uniperceiver.checkpoint.published.names import TEMPERATURES, published_name
from uniperceiver.checkpoint.published.preprocessing import published_image_format, published_tokenizer
from uniperceiver.checkpoint.published.weights import read_published_weights

__all__ = [
    "TEMPERATURES",
    "published_image_format",
    "published_name",
    "published_tokenizer",
    "read_label_set",
    "read_published_weights",
]
