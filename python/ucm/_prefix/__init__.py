"""The prefix cache, for any engine."""
