"""A model's tokenizer config, vocabulary and chat format."""
