"""What every process knows about the model that is served."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from pipeline import VERSION
from pipeline.checkpoint.architecture import Architecture
from pipeline.checkpoint.families import FAMILIES, read_architecture
from pipeline.checkpoint.files import read_json
from pipeline.checkpoint.markup import GEMMA_RESULT, Markup, detect_markup
from pipeline.checkpoint.tokenizer import (
    read_chat_template,
    read_special_tokens,
    read_tool_template,
)
from pipeline.checkpoint.vocabulary import find_tokens
from pipeline.config import Settings
from pipeline.errors import StartupError


class SamplingDefaults(Struct, frozen=True):
    """The part of generation_config.json that applies where a request is silent."""

    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    max_new_tokens: Annotated[int, Meta(ge=1, le=2**62)] | None = None


class Model(Struct, frozen=True, tag=True):
    folder: str
    names: tuple[str, ...]
    architecture: Architecture
    class_name: str  # in transformers
    eos_token_ids: frozenset[int]
    defaults: SamplingDefaults
    chat_template: str | None
    markup: Markup
    special_tokens: dict[str, str]  # by name, such as eos_token
    fingerprint: str  # changes with what can change the output
    weights_digest: str
    has_logits: bool  # false on the fake device
    tool_template: str | None = None  # for chats with tools, if the model has one of its own

    def check_weights(self) -> None:
        """A restart must not go on with open streams, or beside other replicas, on new weights."""
        if _digest(Path(self.folder), "*.safetensors") != self.weights_digest:
            raise StartupError(f"the weights in {self.folder} have changed since they were loaded")


class _EndTokens(Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_EndTokens | None" = None

    def ids(self) -> list[int]:
        own = [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []
        return own + (self.text_config.ids() if self.text_config else [])


def read_model(folder: Path, default_name: str, settings: Settings) -> Model:
    architecture = read_architecture(folder, settings.rope_scaling)
    template, special = (
        read_chat_template(folder, settings.chat_template),
        read_special_tokens(folder),
    )
    tool_template = read_tool_template(folder, settings.chat_template)
    found = find_tokens(folder, special.values())
    tokens = {text: id for text, id in found.items() if id < architecture.vocab_size}
    # Three files can each name some, and chat models often need the one that the others lack.
    ends = [tokens[text] for text in (special.get("eos_token"), GEMMA_RESULT) if text in tokens]
    for name in ("config.json", "generation_config.json"):
        ends += read_json(folder / name, _EndTokens, optional=True).ids()
    weights_digest = _digest(folder, "*.safetensors")
    return Model(
        folder=str(folder.resolve()),
        names=tuple(dict.fromkeys(settings.served_model_name)) or (default_name,),
        architecture=architecture,
        class_name=FAMILIES[read_json(folder / "config.json", dict[str, Any])["model_type"]].name,
        eos_token_ids=frozenset(token for token in ends if 0 <= token < architecture.vocab_size),
        defaults=read_json(folder / "generation_config.json", SamplingDefaults, optional=True),
        chat_template=template,
        markup=detect_markup(tool_template or template, tokens),
        special_tokens=special,
        fingerprint=_fingerprint(folder, weights_digest, template, settings),
        weights_digest=weights_digest,
        has_logits=settings.device != "fake",
        tool_template=tool_template,
    )


def _fingerprint(folder: Path, weights: str, template: str | None, settings: Settings) -> str:
    numerics = settings.device, settings.dtype, settings.tensor_parallel_size, settings.rope_scaling
    modes = settings.static_shapes, settings.quantization
    files = weights, _digest(folder, "*config.json")
    digest = hashlib.sha256(repr((VERSION, template, numerics, modes, files)).encode())
    return f"fp_{digest.hexdigest()[:12]}"


def _digest(folder: Path, pattern: str) -> str:
    """Files count by their size and their last bytes, since reading all weights would take long."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob(pattern)):
        with suppress(OSError), path.open("rb") as file:  # the engine reports a broken one
            start = file.seek(max(0, path.stat().st_size - 65536))
            digest.update(str(start).encode() + file.read())
    return digest.hexdigest()
