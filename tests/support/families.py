"""A tiny random checkpoint of each family, written by transformers."""

import copy

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WINDOW = 24
SLIDING, FULL = "sliding_attention", "full_attention"
# The vocabulary and the MLP do not divide among 8 ranks, and there are fewer KV heads than that.
COMMON = {
    "vocab_size": 1003,
    "hidden_size": 40,
    "intermediate_size": 54,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 256,
    "eos_token_id": None,
}
GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "sliding_window": WINDOW,
    "global_head_dim": 24,
    "hidden_size_per_layer_input": 0,
}
GEMMA_MOE = GEMMA | {
    "enable_moe_block": True,
    "num_experts": 24,
    "top_k_experts": 2,
    "moe_intermediate_size": 14,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 6.0,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": 1003,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 14}
SOME_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | more}


ORIGINAL = {"original_max_position_embeddings": 64}
FAMILIES = {
    "llama": (hf.LlamaConfig, {"attention_bias": True, "mlp_bias": True}),
    "llama 3": (
        hf.LlamaConfig,
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "linear rope": (hf.LlamaConfig, rope("linear")),
    "yarn": (hf.Qwen2Config, rope("yarn", **ORIGINAL)),
    "yarn, tuned": (
        hf.Qwen2Config,
        rope(
            "yarn",
            beta_fast=4.0,
            beta_slow=2.0,
            mscale=2.0,
            mscale_all_dim=1.0,
            truncate=False,
            **ORIGINAL,
        ),
    ),
    "mistral": (hf.MistralConfig, {"sliding_window": WINDOW}),
    "mistral, no window": (hf.MistralConfig, {"sliding_window": None}),
    "qwen2": (hf.Qwen2Config, SOME_SLIDING | {"tie_word_embeddings": True}),
    "qwen3": (hf.Qwen3Config, SOME_SLIDING | {"attention_bias": True}),
    "qwen3 moe": (hf.Qwen3MoeConfig, QWEN_MOE | {"norm_topk_prob": True}),
    "qwen3 moe, some dense": (
        hf.Qwen3MoeConfig,
        QWEN_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    ),
    "gemma4": (hf.Gemma4TextConfig, GEMMA | {"layer_types": None, "num_hidden_layers": 11}),
    "gemma4, untied": (
        hf.Gemma4TextConfig,
        GEMMA | {"tie_word_embeddings": False, "attention_bias": True},
    ),
    "gemma4 moe": (hf.Gemma4TextConfig, GEMMA_MOE),
    "gemma4, multimodal": (
        hf.Gemma4TextConfig,
        GEMMA_MOE | {"use_bidirectional_attention": "vision"},
    ),
}


def write_family(folder, name, dtype=torch.float32, **changes):
    """Writes a checkpoint with random weights, norms and buffers, whose token n is " n"."""
    kind, options = FAMILIES[name]
    config = kind(**copy.deepcopy(COMMON | options | changes))
    torch.manual_seed(0)
    if "multimodal" in name:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
        vision = hf.Gemma4VisionConfig(position_embedding_size=8, **sizes)
        model = hf.Gemma4ForConditionalGeneration(
            hf.Gemma4Config(text_config=config, vision_config=vision)
        )
    else:
        model = hf.AutoModelForCausalLM.from_config(config)
    for key, tensor in model.state_dict().items():
        is_scale = tensor.dim() == 1 and not key.endswith("bias")
        torch.nn.init.normal_(tensor, mean=float(is_scale), std=0.2)
    model.to(dtype).save_pretrained(folder)

    tokenizer = Tokenizer(models.WordLevel({f"▁{n}": n for n in range(config.vocab_size)}, "▁0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


def prompt_of(length, start=0):
    return [(start + n * 37) % 1000 + 1 for n in range(length)]


def snap_to_int8(folder):
    """Gives each row's weights one magnitude, so that quantizing any slice loses nothing."""
    tensors = load_file(folder / "model.safetensors")
    for name, weight in tensors.items():
        if weight.dim() > 1:
            tensors[name] = weight.sign() * weight.abs().mean(-1, keepdim=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
