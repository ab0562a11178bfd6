"""HTTP connections, authentication, request bodies and event streams."""
