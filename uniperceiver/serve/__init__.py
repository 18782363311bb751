"""A model's tasks over the OpenAI API."""
