"""Upstream's import path for patching vLLM."""
