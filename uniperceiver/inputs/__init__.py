"""From files and strings to the tensors that the model reads."""
