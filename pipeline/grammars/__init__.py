"""Structured output. llguidance runs only in worker processes, which can be paused and killed.

Each tokenizer and engine starts a broker process (client.py). The broker forks the workers,
schedules them, and enforces their limits (broker.py).
"""
