"""Blend: a prompt's chunks are reused wherever they stand. docs/guides/blend.md explains it."""
