"""Run-time wrappers of vLLM, where it offers no hook. Each is applied only when it is needed."""
