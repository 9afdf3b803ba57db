"""UCM inside vLLM. This is the only package that knows vLLM."""
