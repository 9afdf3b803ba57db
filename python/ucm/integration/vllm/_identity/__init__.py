"""Namespaces and block ids, from vLLM's configs and requests."""
