"""From config.json to an Architecture, with one file for each family.

The defaults in those files are transformers', which leaves them out of some configs.
"""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pipeline.checkpoint.architecture import Architecture
from pipeline.checkpoint.families.common import BaseConfig
from pipeline.checkpoint.families.gemma4 import Gemma4, Gemma4Wrapper
from pipeline.checkpoint.families.llama import Llama
from pipeline.checkpoint.families.mistral import Mistral
from pipeline.checkpoint.families.qwen2 import Qwen2
from pipeline.checkpoint.families.qwen3 import Qwen3
from pipeline.checkpoint.families.qwen3_moe import Qwen3Moe
from pipeline.checkpoint.files import read_json
from pipeline.checkpoint.rope import stretch
from pipeline.checkpoint.tensors import HEAD, stores_own_head
from pipeline.errors import StartupError

log = logging.getLogger(__name__)


class Family(NamedTuple):
    config: type[BaseConfig]
    name: str  # of the class in transformers
    aliases: tuple[str, ...]  # other classes whose checkpoints that one loads


FAMILIES = {
    "llama": Family(Llama, "LlamaForCausalLM", ("LlamaModel",)),
    "mistral": Family(Mistral, "MistralForCausalLM", ("MistralModel", "MinistralForCausalLM")),
    "ministral": Family(Mistral, "MinistralForCausalLM", ("MinistralModel", "MistralForCausalLM")),
    "qwen2": Family(Qwen2, "Qwen2ForCausalLM", ("Qwen2Model",)),
    "qwen3": Family(Qwen3, "Qwen3ForCausalLM", ("Qwen3Model",)),
    "qwen3_moe": Family(Qwen3Moe, "Qwen3MoeForCausalLM", ("Qwen3MoeModel",)),
    "gemma4_text": Family(Gemma4, "Gemma4ForCausalLM", ("Gemma4TextModel",)),
    "gemma4": Family(Gemma4Wrapper, "Gemma4ForConditionalGeneration", ("Gemma4Model",)),
}


def read_architecture(folder: Path, rope_scaling: str | None = None) -> Architecture:
    path = folder / "config.json"
    config = read_json(path, dict[str, Any])
    model_type, classes = config.get("model_type"), config.get("architectures")
    family = FAMILIES.get(str(model_type))
    if not family or (classes and classes not in ([x] for x in (family.name, *family.aliases))):
        name = classes[0] if isinstance(classes, list) and classes else "with no name"
        raise StartupError(
            f"unsupported architecture {name} (model_type {model_type!r}) in {path}; "
            f"supported: {', '.join(each.name for each in FAMILIES.values())}"
        )
    try:
        architecture = _checked(msgspec.convert(config, family.config).architecture())
    except ValueError as error:
        raise StartupError(f"{path}: {error}") from None
    embedding = f"{architecture.prefix}.embed_tokens.weight"
    if architecture.tied_head and stores_own_head(folder, embedding):  # as after a LoRA merge
        log.warning("%s sets tie_word_embeddings, but %s differs and is used", path, HEAD)
        architecture = msgspec.structs.replace(architecture, tied_head=False)
    try:
        return _extended(architecture, rope_scaling) if rope_scaling else architecture
    except ValueError as error:
        raise StartupError(f"--rope-scaling {rope_scaling}: {error}") from None


def _checked(architecture: Architecture) -> Architecture:
    for layer in architecture.layers:
        if architecture.heads % layer.kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if layer.head_size % 2 or not layer.head_size:
            raise ValueError(f"head_dim is {layer.head_size}, and RoPE needs pairs")
    if (experts := architecture.experts) and experts.active > experts.count:
        raise ValueError(f"a token cannot use {experts.active} of {experts.count} experts")
    return architecture


def _extended(architecture: Architecture, scaling: str) -> Architecture:
    """Sliding layers with a RoPE of their own see no farther than before, so they keep it."""
    layers, replace = architecture.layers, msgspec.structs.replace
    old = next((layer for layer in layers if layer.window is None), layers[0]).rope
    new = stretch(old, scaling, architecture.max_positions)
    positions = int(new.original_max_position_embeddings * new.factor / old.factor)
    if positions <= architecture.max_positions:
        raise ValueError(f"{positions} positions are no more than the model's own")
    return replace(
        architecture,
        layers=tuple(replace(layer, rope=new) if layer.rope == old else layer for layer in layers),
        max_positions=positions,
    )
