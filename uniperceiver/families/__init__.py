"""Other people's models as ours: for each family its config, the names of its weights, and its inputs."""
