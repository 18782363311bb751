"""The fields of a document: their schema, their values, and how sure a model is of each."""
