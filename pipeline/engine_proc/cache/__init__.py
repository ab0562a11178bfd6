"""The paged KV cache's bookkeeping, with prefix caching."""
