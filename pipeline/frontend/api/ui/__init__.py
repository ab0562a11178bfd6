"""The live page: a chat, and a picture of the pipeline."""
