"""Resume state, and importers of other people's weights."""
