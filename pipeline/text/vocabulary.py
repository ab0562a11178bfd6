"""Reads each token's bytes from tokenizer.json.

llguidance's `decode_bytes` could do this, but takes three times as long, and every start and
restart of a detokenizer would wait for it.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from pipeline.checkpoint.files import read_json
from pipeline.errors import StartupError

# Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards, in order.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary(NamedTuple):
    """The bytes of every token."""

    pieces: list[bytes]  # by id; empty for a special token, and for an id that has no token
    adds_prefix_space: bool  # before a text, as SentencePiece does
    names: dict[int, bytes]  # of the special tokens, by id

    def spelling(self, token: int) -> bytes:
        """Returns the token's bytes, or its name if it is a special token."""
        return self.pieces[token] or self.names.get(token, b"")


class _AddedToken(Struct):
    id: int
    content: str
    special: bool = False


class _Tokens(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerFile(Struct):
    model: _Tokens
    added_tokens: list[_AddedToken] = []
    decoder: dict[str, Any] | None = None

    def ids(self) -> dict[str, int]:
        vocab = self.model.vocab
        if isinstance(vocab, list):
            vocab = {text: token for token, (text, _) in enumerate(vocab)}
        return vocab | {added.content: added.id for added in self.added_tokens}


def find_tokens(folder: Path, texts: Collection[str]) -> dict[str, int]:
    """Returns the ids of all added tokens, and of any other tokens among `texts`."""
    file = read_json(folder / "tokenizer.json", _TokenizerFile)
    ids = file.ids()
    wanted = [*texts, *(added.content for added in file.added_tokens)]
    return {text: ids[text] for text in wanted if text in ids}


def read_vocabulary(folder: Path, size: int) -> Vocabulary:
    file = read_json(folder / "tokenizer.json", _TokenizerFile)
    decoder = file.decoder or {"type": "missing"}
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    if steps.keys() == {"ByteLevel"}:
        to_bytes, adds_prefix_space = _from_byte_level, False
    elif steps and steps.keys() <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        to_bytes, adds_prefix_space = _from_sentencepiece, bool(steps.get("Strip", {}).get("start"))
        if metaspace := steps.get("Metaspace"):
            adds_prefix_space = metaspace.get("prepend_scheme") != "never"
    else:
        raise StartupError(
            f"the decoder in {folder / 'tokenizer.json'} ({', '.join(steps)}) is not supported: "
            "it must be byte-level or SentencePiece-style"
        )

    names = {added.id: added.content.encode() for added in file.added_tokens if added.special}
    pieces = [b""] * size
    for text, token in file.ids().items():
        if token < size and token not in names:
            pieces[token] = to_bytes(text)
    return Vocabulary(pieces, adds_prefix_space, names)


def _from_byte_level(text: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, text))
    except KeyError:  # an added token, written as plain text
        return text.encode()


def _from_sentencepiece(text: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(text):
        return bytes.fromhex(match[1])
    return text.replace("▁", " ").encode()
