"""Text to ids. In a chat, control tokens come from the template alone.

`shield` swaps the control tokens in a user's text for secret stand-ins before the template runs.
`encode_chat` then gives the template's own control tokens secret aliases, puts the user's text
back, and encodes with the real names switched off. So the text is split in one pass, as usual.
"""

import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from tokenizers import AddedToken, Tokenizer

from pipeline.errors import context_overflow
from pipeline.telemetry.spans import recorder

# Ordinary text has fewer characters than this in a token.
CHARACTERS_PER_TOKEN = 8
# More tokens than cutting a text can add, by splitting its last word differently.
CUT_SLACK = 256


class Encoder:
    def __init__(self, tokenizer: Tokenizer, markers: Collection[str] = ()) -> None:
        """`markers` are control tokens too, even if the tokenizer does not call them special."""
        self._tokenizer = tokenizer
        self._longest_token = max(64, *(len(token.encode()) for token in tokenizer.get_vocab()))
        added = tokenizer.get_added_tokens_decoder()
        tokenizer.add_special_tokens([each for each in added.values() if each.content in markers])
        added = tokenizer.get_added_tokens_decoder()
        controls = {token.content: (id, token) for id, token in added.items() if token.special}
        # Digits only, so that no template filter or normalizer changes them. A template could
        # still give one away, so the aliases, which it never sees, have a secret of their own.
        secret, other = (str(10**30 + secrets.randbits(96)) for _ in range(2))
        self._stand_ins = {text: f"{secret}{id:08}" for text, (id, _) in controls.items()}
        aliases = {text: f"{other}{id:08}" for text, (id, _) in controls.items()}
        tokenizer.add_tokens(
            [_renamed(controls[text][1], alias) for text, alias in aliases.items()]
        )
        self._real_ids = {
            tokenizer.token_to_id(aliases[text]): controls[text][0] for text in aliases
        }
        self._swaps = aliases | {stand_in: text for text, stand_in in self._stand_ins.items()}

        longest_first = sorted(controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._stand_in = re.compile(rf"{secret}[0-9]{{8}}")
        self._either = re.compile(f"{self._stand_in.pattern}|{self._control.pattern}")

    def encode_prompt(self, text: str, limit: int, add_special_tokens: bool) -> list[int]:
        """A raw prompt is its author's to format: control tokens count, and BOS is added."""
        return self._encode(text, limit, "prompt", add_special_tokens)

    def encode_text(self, text: str, limit: int) -> list[int]:
        return self.encode_chat(self.shield(text), limit)

    def cut(self, text: str, tokens: int) -> tuple[str, str]:
        """As much of a user's text as has this many tokens, and for an error, how many it has."""
        size = self._longest_token * (tokens + CUT_SLACK)
        with self._controls_as_text():
            offsets = self._tokenizer.encode(text[:size], add_special_tokens=False).offsets
        count = str(len(offsets)) if size >= len(text) else f"over {len(offsets) - 1}"
        return (text[: offsets[tokens][0]] if len(offsets) > tokens else text[:size]), count

    def token_id(self, text: str) -> int | None:
        id: int | None = self._tokenizer.token_to_id(text)
        return id

    def decode(self, ids: list[int]) -> str:
        """Ids past the vocabulary have no text, and must not give away the aliases."""
        known = [id for id in ids if id not in self._real_ids]
        text: str = self._tokenizer.decode(known, skip_special_tokens=False)
        return text

    def check_size(self, size: int, limit: int) -> None:
        """Refuses a chat that cannot fit, before any work that grows with its bytes."""
        if size > limit * self._longest_token:
            raise context_overflow(limit, f"the prompt is too long: {size} bytes", "messages")

    def shield(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda match: self._stand_ins[match[0]], value)
        if isinstance(value, list):
            return [self.shield(item) for item in value]
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        return value

    def encode_chat(self, rendered: str, limit: int) -> list[int]:
        """`rendered` comes from shielded messages. A template writes its own BOS."""
        if not self._stand_in.search(rendered):
            return self._encode(rendered, limit, "messages", add_special_tokens=False)
        text = self._either.sub(lambda match: self._swaps.get(match[0], ""), rendered)
        with self._controls_as_text():
            ids = self._encode(text, limit, "messages", add_special_tokens=False)
        return [self._real_ids.get(id, id) for id in ids]

    @contextmanager
    def _controls_as_text(self) -> Iterator[None]:
        self._tokenizer.encode_special_tokens = True
        try:
            yield
        finally:
            self._tokenizer.encode_special_tokens = False

    def _encode(self, text: str, limit: int, param: str, add_special_tokens: bool) -> list[int]:
        """Tries a huge text's beginning first, so the work is bounded by the context's length."""
        size = CHARACTERS_PER_TOKEN * (limit + CUT_SLACK)
        while True:
            with recorder.span("encode"):
                ids: list[int] = self._tokenizer.encode(
                    text[:size], add_special_tokens=add_special_tokens
                ).ids
            whole = size >= len(text)
            if len(ids) >= limit + (0 if whole else CUT_SLACK):
                count = len(ids) if whole else f"over {len(ids) - CUT_SLACK}"
                raise context_overflow(limit, f"the prompt is too long: {count} tokens", param)
            if whole:
                return ids
            size *= 4


def _renamed(token: AddedToken, content: str) -> AddedToken:
    return AddedToken(content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
