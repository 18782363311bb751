"""Labelling a folder by checking what a model suggests. The page for it is in `app/`."""
