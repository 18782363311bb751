"""A page on which to try a model. It needs the `app` extra."""
