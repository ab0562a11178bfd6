"""State in shared memory, which outlives the process that writes it."""
