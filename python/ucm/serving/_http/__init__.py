"""The request layer as middleware on `vllm serve`."""
