"""The frontend process: the HTTP server, admission, and the open streams."""
