"""A Ray Serve application. Each of its replicas runs the whole pipeline, and relays to it."""
