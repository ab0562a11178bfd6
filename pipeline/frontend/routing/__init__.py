"""Which model and replica a request goes to, and whether it is admitted."""
