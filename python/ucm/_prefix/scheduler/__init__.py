"""Decides what each request loads and saves."""
