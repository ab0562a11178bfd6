"""Llama's network, which Mistral and the Qwen families share."""

from torch import Tensor, nn

from pipeline.engine_proc.models.decoder import Decoder
from pipeline.engine_proc.models.layers import (
    Attention,
    GatedMLP,
    LayerBuilder,
    MixtureOfExperts,
    Norm,
)
from pipeline.engine_proc.models.ops import Batch


class Layer(nn.Module):
    def __init__(self, builder: LayerBuilder, index: int) -> None:
        super().__init__()
        name, layer = f"{builder.arch.prefix}.layers.{index}", builder.arch.layers[index]
        self.ops = builder.ops
        self.attention_norm = Norm(builder, f"{name}.input_layernorm")
        self.attention = Attention(builder, f"{name}.self_attn", index)
        self.mlp_norm = Norm(builder, f"{name}.post_attention_layernorm")
        self.mlp = (
            MixtureOfExperts(builder, f"{name}.mlp.experts", router=f"{name}.mlp.gate")
            if layer.has_experts
            else GatedMLP(builder, f"{name}.mlp", layer.mlp_size)
        )

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Tensor, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, total = self.attention_norm.of_sum(x, residual)
        x, cache = self.attention(x, angles, cache, batch)
        [x] = self.ops.all_reduce(x)
        x, total = self.mlp_norm.of_sum(x, total)
        [x] = self.ops.all_reduce(self.mlp(x))
        return x, total, cache


class Llama(Decoder):
    def make_layer(self, builder: LayerBuilder, index: int) -> nn.Module:
        return Layer(builder, index)

    def hidden_states(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        x, residual = self.embedding(batch), None
        for layer, (rope, cache) in zip(self.layers, self.wiring, strict=True):
            x, residual, caches[cache] = layer(x, residual, self.angles[rope], caches[cache], batch)
        return self.norm.of_sum(x, residual)[0]
