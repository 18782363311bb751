"""Readers for the files published with the original Uni-Perceiver: checkpoints, label sets and the BPE merges."""

from uniperceiver.checkpoint.original.labels import read_label_set
from uniperceiver.checkpoint.original.names import published_name, temperature_name
from uniperceiver.checkpoint.original.preprocessing import published_image_format, published_tokenizer
from uniperceiver.checkpoint.original.weights import read_published_weights, stored_temperatures

__all__ = [
    "published_image_format",
    "published_name",
    "published_tokenizer",
    "read_label_set",
    "read_published_weights",
    "stored_temperatures",
    "temperature_name",
]
