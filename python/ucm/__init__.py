"""UCM: a KV-cache manager for LLM serving."""
