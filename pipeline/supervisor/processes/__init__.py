"""Starts the child processes, and restarts those that die or freeze."""
