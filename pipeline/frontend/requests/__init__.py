"""A request's path from the tokenizer through the engine, and its replay after a crash."""
