"""Moves blocks between an engine's tensors and the store. Needs torch, but no engine."""
