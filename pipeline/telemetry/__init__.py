"""Metrics, spans and profiles."""
