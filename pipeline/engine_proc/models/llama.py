"""Llama's network, which Mistral and the Qwen families share."""

from torch import Tensor, nn

from pipeline.engine_proc.models.decoder import Decoder
from pipeline.engine_proc.models.layers import Attention, GatedMLP, MixtureOfExperts, Norm, Parts
from pipeline.engine_proc.models.ops import Batch


class Layer(nn.Module):
    def __init__(self, parts: Parts, index: int) -> None:
        super().__init__()
        name, layer = f"{parts.shape.prefix}.layers.{index}", parts.shape.layers[index]
        self.ops = parts.ops
        self.attention_norm = Norm(parts, f"{name}.input_layernorm")
        self.attention = Attention(parts, f"{name}.self_attn", index)
        self.mlp_norm = Norm(parts, f"{name}.post_attention_layernorm")
        self.mlp = (
            MixtureOfExperts(parts, f"{name}.mlp.experts", router=f"{name}.mlp.gate")
            if layer.has_experts
            else GatedMLP(parts, f"{name}.mlp", layer.mlp_size)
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
    def make_layer(self, parts: Parts, index: int) -> nn.Module:
        return Layer(parts, index)

    def hidden_states(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        x, residual = self.embedding(batch), None
        for layer, (rope, cache) in zip(self.layers, self.wiring, strict=True):
            x, residual, caches[cache] = layer(x, residual, self.angles[rope], caches[cache], batch)
        return self.norm.of_sum(x, residual)[0]
