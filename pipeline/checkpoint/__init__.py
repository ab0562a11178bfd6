"""Reads a Hugging Face model folder, without torch or transformers."""
