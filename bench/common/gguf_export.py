"""Writes a Llama checkpoint as an f16 GGUF file with no tokenizer: the workloads are token ids."""

from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from pipeline.checkpoint.families import read_architecture


def export(folder: Path, target: Path) -> None:
    arch = read_architecture(folder)
    layers, first = len(arch.layers), arch.layers[0]
    if arch.network != "llama" or arch.qk_norm or first.window or first.rope.rope_type != "default":
        raise SystemExit("only a plain Llama can be converted here: give your own file with --gguf")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")
    for key, value in {
        "vocab_size": arch.vocab_size,
        "context_length": arch.max_positions,
        "block_count": layers,
        "embedding_length": arch.hidden_size,
        "feed_forward_length": first.mlp_size,
        "attention.head_count": arch.heads,
        "attention.head_count_kv": first.kv_heads,
        "attention.key_length": first.head_size,
        "attention.value_length": first.head_size,
        "rope.dimension_count": first.head_size,
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_rope_freq_base(first.rope.rope_theta)
    writer.add_layer_norm_rms_eps(arch.norm_epsilon)

    # RoPE pairs channel i with i + half in the checkpoint, and with its neighbour in llama.cpp.
    pairing = torch.arange(first.head_size).view(2, -1).T.flatten()
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for path in sorted(folder.glob("model*.safetensors")):
        for name, tensor in load_file(path).items():
            module, _, kind = name.rpartition(".")
            if module.endswith(("q_proj", "k_proj")):
                by_head = tensor.view(len(tensor) // first.head_size, first.head_size, -1)
                tensor = by_head[:, pairing].view_as(tensor)
            stored = tensor.half() if tensor.dim() == 2 else tensor.float()
            writer.add_tensor(f"{gguf_names.get_name(module)}.{kind}", stored.numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
