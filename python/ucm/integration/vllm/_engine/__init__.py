"""What UCM reads from vLLM, and what it requires of it."""
