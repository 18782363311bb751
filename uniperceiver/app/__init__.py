"""The pages on which to try a model and to review labels. They need the `app` extra."""
