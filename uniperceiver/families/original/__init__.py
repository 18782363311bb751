"""Readers for the files of the original Uni-Perceiver: checkpoints, label sets and the BPE merges."""

from uniperceiver.families.original.labels import read_label_set
from uniperceiver.families.original.names import original_name, temperature_name
from uniperceiver.families.original.preprocessing import original_image_format, original_tokenizer
from uniperceiver.families.original.weights import read_original_weights, stored_temperatures

__all__ = [
    "original_image_format",
    "original_name",
    "original_tokenizer",
    "read_label_set",
    "read_original_weights",
    "stored_temperatures",
    "temperature_name",
]
