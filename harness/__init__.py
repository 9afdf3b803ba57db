"""Runs real vLLM servers for the demo, the benchmarks and the tests."""
