"""The routes. Each API translates its request to a Generation, and a Stream to its reply."""
