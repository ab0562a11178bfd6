"""Seeing inside the server: metrics, spans and profiles."""
