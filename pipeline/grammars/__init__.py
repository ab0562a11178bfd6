"""Structured output. llguidance runs only in worker processes, which can be paused and killed.

A tokenizer or an engine starts its own broker at its first constraint (client.py). The broker forks
the workers, schedules them, and holds them to their limits (broker.py).
"""
