"""llguidance, set up for a model. The tokenizer checks grammars, and the engine runs them."""

from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from pipeline.checkpoint.files import read_text
from pipeline.checkpoint.model import Model


class Matchers:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._tokenizer: LLTokenizer | None = None

    def load(self) -> LLTokenizer:
        """Takes a moment the first time. Raises ValueError if llguidance cannot use the model's."""
        model = self._model
        if not model.eos_token_ids:
            raise ValueError("the model has no end token")
        if self._tokenizer is None:
            source, ends = (
                read_text(Path(model.folder, "tokenizer.json")),
                sorted(model.eos_token_ids),
            )
            self._tokenizer = LLTokenizer(source, model.architecture.vocab_size, ends)
        return self._tokenizer

    def compile(self, grammar: str) -> LLMatcher:
        """Lets go of the GIL. A bad grammar gives a matcher in its error state."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.load(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the dearest, and shows a grammar with no output
        return matcher
