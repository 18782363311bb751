"""Using a trained model: predicting, scoring and folding."""
