"""Plans a model's memory, limits and parallelism from its config and the settings alone."""
