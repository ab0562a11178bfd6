"""The one internal request that every API dialect becomes, and its admission to the engine."""

import secrets
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from pipeline.checkpoint.model import Model
from pipeline.config import Seconds
from pipeline.errors import RequestError, context_overflow
from pipeline.messages import Chat, Echo, Sampling, Submit, TextOptions

T = TypeVar("T")

MAX_CHOICES = 256
MAX_STOP_CHARACTERS = 256 * 1024
MAX_LOGPROBS = 2**20

Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
Bias = Annotated[float, Meta(ge=-100, le=100)]


class Options(Struct, kw_only=True):
    """How to generate. None leaves the choice to the model's defaults."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=1024)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=256)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    timeout: Seconds | None = None


class Generation(Struct, kw_only=True):
    prompts: Chat | list[str] | list[list[int]]
    options: Options
    max_tokens: int | None
    default_max_tokens: int | None = None  # the dialect's; with none, the context is the limit
    logprobs: int | None = None  # the number of alternatives to give with each token
    echo: bool = False
    # What the dialect calls these, for errors:
    prompt_field: str
    max_tokens_field: str

    @property
    def prompt_count(self) -> int:
        return 1 if isinstance(self.prompts, Chat) else len(self.prompts)

    @property
    def stops(self) -> list[str]:
        stop = self.options.stop or []
        return [stop] if isinstance(stop, str) else stop

    def text_options(self, index: int, prompt: list[int]) -> TextOptions:
        echo = None
        if self.echo and not isinstance(self.prompts, Chat):
            given = self.prompts[index]
            echo = Echo(
                prompt, given if isinstance(given, str) else None, self.logprobs is not None
            )
        return TextOptions(
            stop=self.stops,
            min_tokens=self.options.min_tokens or 0,
            continues_prompt=not isinstance(self.prompts, Chat),
            echo=echo,
        )


def check_size(generation: Generation) -> None:
    """Each choice has its own copy of the options, so their product is what a stage must bear."""
    field = generation.prompt_field
    choices = generation.prompt_count * (generation.options.n or 1)
    if choices > MAX_CHOICES:
        raise RequestError(f"`{field}` and `n` ask for over {MAX_CHOICES} choices.", field)
    if choices * sum(map(len, generation.stops)) > MAX_STOP_CHARACTERS:
        message = f"`stop`, times the number of choices, is over {MAX_STOP_CHARACTERS} characters."
        raise RequestError(message, "stop")


def check_scores(submits: list[Submit]) -> None:
    """A whole reply is built at once, while other streams wait. One choice is bounded anyway."""
    entries = sum(
        (len(each.prompt) * sampling.score_prompt + sampling.max_tokens) * (1 + sampling.logprobs)
        for each in submits
        if (sampling := each.sampling).logprobs is not None
    )
    if len(submits) > 1 and entries > MAX_LOGPROBS:
        message = f"`logprobs` could give {entries} entries, over the limit of {MAX_LOGPROBS}."
        raise RequestError(f"{message} Ask for fewer choices or tokens.", "logprobs")


def admit(generation: Generation, prompt: list[int], model: Model, context: int) -> list[Sampling]:
    """The sampling for each of one prompt's choices. Nothing unchecked reaches the engine."""
    options, defaults = generation.options, model.defaults
    vocab_size = model.architecture.vocab_size
    if generation.logprobs is not None and not model.has_logits:
        raise RequestError("`logprobs` is not supported on the fake device.", "logprobs")
    max_tokens = _max_tokens(generation, len(prompt), defaults.max_new_tokens, context)
    _check_ids(prompt, vocab_size, generation.prompt_field)
    stop_ids = frozenset(_check_ids(options.stop_token_ids or [], vocab_size, "stop_token_ids"))
    bias = _logit_bias(options.logit_bias or {}, vocab_size)
    model_temperature = 0.0 if defaults.do_sample is False else defaults.temperature
    temperature = _first(options.temperature, model_temperature, 1.0)
    top_k = _first(options.top_k, defaults.top_k, 0)
    # A greedy request needs no luck, and so repeats itself on the fake device too.
    seed = _first(options.seed, None, secrets.randbits(64) if temperature else 0)
    return [
        Sampling(
            max_tokens=max_tokens,
            min_tokens=options.min_tokens or 0,
            temperature=temperature,
            top_k=top_k if 0 < top_k < vocab_size else 0,
            top_p=_first(options.top_p, defaults.top_p, 1.0),
            min_p=_first(options.min_p, defaults.min_p, 0.0),
            seed=(seed + (choice << 48)) % 2**64,
            repetition_penalty=_first(options.repetition_penalty, defaults.repetition_penalty, 1.0),
            presence_penalty=options.presence_penalty or 0.0,
            frequency_penalty=options.frequency_penalty or 0.0,
            logit_bias=bias,
            stop_token_ids=stop_ids if options.ignore_eos else stop_ids | model.eos_token_ids,
            logprobs=generation.logprobs,
            score_prompt=generation.echo and generation.logprobs is not None,
        )
        for choice in range(options.n or 1)
    ]


def _first(requested: T | None, models: T | None, otherwise: T) -> T:
    """An explicit 0 is a choice, so only None falls through."""
    if requested is not None:
        return requested
    return otherwise if models is None else models


def _max_tokens(generation: Generation, prompt: int, models: int | None, context: int) -> int:
    room, asked = context - prompt, generation.max_tokens
    if not prompt:
        raise RequestError(f"`{generation.prompt_field}` has no tokens.", generation.prompt_field)
    if room < 1:
        detail = f"the prompt is too long: {prompt} tokens"
        raise context_overflow(context, detail, generation.prompt_field)
    if asked and asked > room:
        field = generation.max_tokens_field
        detail = f"the prompt's {prompt} tokens leave room for {room}, but `{field}` is {asked}"
        raise context_overflow(context, detail, field)
    limit = _first(asked, None, min(room, models or generation.default_max_tokens or room))
    if (generation.options.min_tokens or 0) > limit:
        raise RequestError(f"`min_tokens` is more than the limit of {limit} tokens.", "min_tokens")
    return limit


def _check_ids(ids: list[int], vocab_size: int, field: str) -> list[int]:
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise RequestError(
                f"`{field}` has the token id {extreme}; ids go from 0 to {vocab_size - 1}.", field
            )
    return ids


def _logit_bias(given: dict[str, float], vocab_size: int) -> dict[int, float]:
    for key in given:
        if not (key.isascii() and key.isdigit() and len(key) < 20):
            raise RequestError(f"`logit_bias` key {key[:40]!r} is not a token id.", "logit_bias")
    bias = {int(key): value for key, value in given.items()}
    _check_ids(list(bias), vocab_size, "logit_bias")
    return bias
