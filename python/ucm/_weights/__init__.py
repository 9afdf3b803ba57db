"""Identifies a model's weights by their contents, for any engine."""
