"""llguidance, set up for a model. Only the broker and its workers import it."""

import json
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pipeline.checkpoint.files import read_text
from pipeline.planning.model_info import ModelInfo


class GrammarCompiler:
    """Compiles grammars into matchers over one model's vocabulary."""

    def __init__(self, model: ModelInfo) -> None:
        self.model = model
        self.tokenizer = cache(self._build_tokenizer)

    def _build_tokenizer(self) -> LLTokenizer:
        """Raises ValueError if llguidance refuses the tokenizer, or StartupError if it changed."""
        model = self.model
        if not model.eos_token_ids:
            raise ValueError("the model has no end token")
        source = read_text(Path(model.folder, "tokenizer.json"))
        model.check_tokenizer()  # this can be long after the start
        return LLTokenizer(source, model.architecture.vocab_size, sorted(model.eos_token_ids))

    @cached_property
    def text_tokens(self) -> int:
        """A bitmask of the tokens that can begin free text, with token 0 in the lowest bit."""
        return int.from_bytes(self.compile("start: /(?s:.+)/").compute_bitmask(), "little")

    def compile(self, grammar: str) -> LLMatcher:
        """Returns a matcher for the grammar. It is in its error state if the grammar is bad."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the slowest mask, and it reveals an unsatisfiable grammar
        return matcher

    def find_error(self, *grammars: dict[str, Any]) -> str:
        """Returns why the first grammar, which may refer to the rest, is unusable, or ""."""
        matcher = self.compile(json.dumps({"grammars": grammars}))
        error = matcher.get_error().replace("NoExtensionBias", "nothing can satisfy it")
        return error or "; ".join(matcher.get_grammar_warnings())
