"""OpenAI's dialect: its requests to a Generation, and a Stream to its replies."""
