"""Loads a model's tokenizer from tokenizer.json, as it is written.

transformers 5 replaces the file's rules with those of the class that the config names. That loses
rules that a model was trained with, such as SmolLM2's for digits, and raises its loss.
"""

from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from pipeline.checkpoint.files import read_text
from pipeline.errors import StartupError
from pipeline.text.tokenizer_config import read_tokenizer_config


def load_tokenizer(folder: Path, special_tokens: dict[str, str]) -> Tokenizer:
    """Returns the folder's tokenizer, with no truncation or padding."""
    source = read_text(path := folder / "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot load {path}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()

    # The config can name tokens that tokenizer.json leaves out.
    config = read_tokenizer_config(folder)
    declared = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokenizer.add_tokens([AddedToken(**fields) for _, fields in declared])
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    named = dict.fromkeys(special_tokens.values())
    tokenizer.add_special_tokens([text for text in named if text not in added])
    return tokenizer
