"""Continuous batching with chunked prefill."""
