"""From a config to a model, its tasks and a trainer; and the folder that a run writes."""
