"""Readers for the files of the original Uni-Perceiver: checkpoints, label sets and the BPE merges."""
