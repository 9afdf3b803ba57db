"""UCM's sparse methods on vLLM. Imported only if one is configured."""
