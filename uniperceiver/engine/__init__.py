"""Training, evaluation and prediction, from typed arguments."""
