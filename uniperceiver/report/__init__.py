"""What is written for people to read: the model card, the report on a run, and task interference."""
