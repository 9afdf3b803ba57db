"""Run-time wraps of vLLM. Each is applied only when its feature is on, and checks what it wraps."""
