"""What there is to do for each kind of request, in steps between which others get a turn."""

import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait

from pipeline.checkpoint.matchers import Matchers
from pipeline.checkpoint.model import Model
from pipeline.errors import RequestError
from pipeline.messages import Chat, Ids, Questions, Texts, Tokenize, Tokenized
from pipeline.tokenizer_proc.grammar import build_grammar
from pipeline.tokenizer_proc.prompts import Prompts
from pipeline.tokenizer_proc.questions import encode_questions

GRAMMAR_SECONDS = 5.0

# A step yields True if the job is only waiting.
Steps = Generator[bool | None, None, None]


class Jobs:
    def __init__(self, model: Model) -> None:
        self.checking: tuple[str, float] | None = None  # whose grammar, and since when
        self._prompts = Prompts(model)
        self._matchers = Matchers(model)
        self._checker = ThreadPoolExecutor(1)

    @property
    def overdue(self) -> str | None:
        """The request whose grammar is over the time limit. Only the process's end stops it."""
        checking = self.checking
        return (
            checking[0] if checking and time.monotonic() > checking[1] + GRAMMAR_SECONDS else None
        )

    def steps(self, job: Tokenize, done: Tokenized) -> Steps:
        """Fills in `done`, or raises RequestError."""
        encoder, limit = self._prompts.encoder, job.max_model_len
        chat = job.prompts if isinstance(job.prompts, Chat) else None
        match job.prompts:
            case Chat():
                prompt, done.reasoning = self._prompts.encode(job.prompts, limit)
                done.prompts.append(prompt)
                done.reasoning_end = self._prompts.reasoning_end
            case Texts(texts, add_special_tokens):
                for text in texts:
                    if done.prompts:
                        yield None
                    done.prompts.append(encoder.encode_prompt(text, limit, add_special_tokens))
            case Questions() as asked:
                yield from encode_questions(self._prompts, asked, limit, done)
            case Ids(ids):
                done.text = encoder.decode(ids)
        if job.constraint or (chat and chat.holds_calls):
            check = self._checker.submit(self._check, job, chat, done)
            try:
                while wait([check], 0.002).not_done:
                    yield True
            finally:
                check.cancel()
            check.result()

    def _check(self, job: Tokenize, chat: Chat | None, done: Tokenized) -> None:
        try:
            self._matchers.load()  # before the clock starts
        except ValueError as error:
            raise RequestError(f"This model's output cannot be constrained: {error}") from None
        self.checking = job.id, time.monotonic()
        try:
            markup = self._prompts.markup
            done.grammar = build_grammar(
                self._matchers, markup, job.constraint, chat, done.reasoning
            )
        finally:
            self.checking = None
