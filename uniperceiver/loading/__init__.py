"""From a path or a hub id to a model, and back."""
