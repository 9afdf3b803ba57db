"""Sparse attention. `base`, `factory` and `state` are public, under upstream's names."""
