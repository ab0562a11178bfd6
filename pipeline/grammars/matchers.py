"""llguidance, set up for a model. Only the grammar workers run it."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pipeline.checkpoint.files import read_text
from pipeline.planning.model_info import ModelInfo


class GrammarCompiler:
    def __init__(self, model: ModelInfo) -> None:
        self.model = model
        self._tokenizer: LLTokenizer | None = None

    def load(self) -> LLTokenizer:
        """Takes a moment the first time.

        Raises ValueError if llguidance cannot use the model's, and StartupError if it has changed.
        """
        model = self.model
        if not model.eos_token_ids:
            raise ValueError("the model has no end token")
        if self._tokenizer is None:
            source = read_text(Path(model.folder, "tokenizer.json"))
            model.check_tokenizer()  # this can be long after the start
            ends = sorted(model.eos_token_ids)
            self._tokenizer = LLTokenizer(source, model.architecture.vocab_size, ends)
        return self._tokenizer

    @cached_property
    def text_tokens(self) -> int:
        """One bit for each token that can begin a text, the lowest first."""
        return int.from_bytes(self.compile("start: /(?s:.+)/").compute_bitmask(), "little")

    def compile(self, grammar: str) -> LLMatcher:
        """A bad grammar gives a matcher in its error state."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.load(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the dearest, and shows a grammar with no output
        return matcher

    def find_error(self, *grammars: dict[str, Any]) -> str:
        """Why llguidance cannot hold output to the first, which may refer to the rest, or ""."""
        matcher = self.compile(json.dumps({"grammars": grammars}))
        error = matcher.get_error().replace("NoExtensionBias", "nothing can satisfy it")
        return error or "; ".join(matcher.get_grammar_warnings())
