"""Metrics: counted in C by each process, and shown by the one that has /metrics."""
