"""Blend: a prompt's chunks are reused wherever they stand. docs/blend.md explains it."""
