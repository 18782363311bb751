"""Readers for the files published with the original Uni-Perceiver: checkpoints, label sets and the BPE merges."""

from uniperceiver.checkpoint.published.labels import read_label_set
from uniperceiver.checkpoint.published.names import published_name, temperature_name
from uniperceiver.checkpoint.published.preprocessing import published_image_format, published_tokenizer
from uniperceiver.checkpoint.published.weights import read_published_weights, stored_temperatures

__all__ = [
    "published_image_format",
    "published_name",
    "published_tokenizer",
    "read_label_set",
    "read_published_weights",
    "stored_temperatures",
    "temperature_name",
]
