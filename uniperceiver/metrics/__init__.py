"""Scores for captions, retrieval, classification and answers. All are times 100; import the submodules directly."""
