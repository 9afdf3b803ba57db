"""vLLM's KV connector, over `ucm._prefix`."""
