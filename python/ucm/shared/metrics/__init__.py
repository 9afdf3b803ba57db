"""Upstream's interfaces to the metrics."""
