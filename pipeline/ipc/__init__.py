"""ZeroMQ transport, and the loop that every stage runs."""
