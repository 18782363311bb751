"""Translates the original Uni-Perceiver's YAML files to our keys."""
