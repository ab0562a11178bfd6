"""Loads, places and unloads models."""
