"""The parts of the encoder, in plain PyTorch. They see tensors, spans and decisions, and no task or config."""
