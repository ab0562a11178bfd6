"""Structured output. llguidance runs only in worker processes, which can be paused and killed.

A tokenizer or an engine has a broker of its own (client.py). The broker forks the workers,
schedules them, and holds them to their limits (broker.py).
"""
