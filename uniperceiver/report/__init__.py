"""What is written for people to read: the report on a run, and task interference."""
