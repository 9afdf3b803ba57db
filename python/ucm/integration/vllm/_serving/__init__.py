"""What the request layer needs of vLLM."""
