"""Making a new model from existing weights: from towers, with experts added, or with other settings."""
