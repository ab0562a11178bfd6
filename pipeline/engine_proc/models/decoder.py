"""What surrounds any family's layers: the embedding, RoPE's tables, the caches and the head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline.checkpoint.architecture import Architecture
from pipeline.engine_proc.models.layers import Attention, Embedding, Norm, Parts
from pipeline.engine_proc.models.ops import Batch, CacheLayout, Ops, parameter
from pipeline.engine_proc.models.rope import rope_angles
from pipeline.engine_proc.models.weights import Weights
from pipeline.errors import StartupError


class Decoder(nn.Module):
    """No parameter is registered twice: Neuron finds each one by its name."""

    def __init__(self, ops: Ops, weights: Weights, shape: Architecture, length: int) -> None:
        super().__init__()
        self.ops, self.shape = ops, shape
        parts, prefix = Parts(ops, weights, shape), shape.prefix
        self.layers = nn.ModuleList(self.make_layer(parts, n) for n in range(len(shape.layers)))
        self.norm = Norm(parts, f"{prefix}.norm")

        table, sizes = f"{prefix}.embed_tokens.weight", [shape.vocab_size, shape.hidden_size]
        self.embedding = Embedding(parts, table, shape.hidden_size)
        self.head = None
        if not shape.tied_head:
            mine = weights.part(shape.vocab_size)
            self.head = ops.matrix(weights.matrix("lm_head.weight", sizes, mine))
        elif "lm_head.weight" in weights and not torch.equal(
            weights.matrix("lm_head.weight", sizes), weights.matrix(table, sizes)
        ):
            raise StartupError(
                "tie_word_embeddings is set, but lm_head.weight is a different matrix"
            )

        ropes = [(layer.rope, layer.head_size) for layer in shape.layers]
        distinct = list(dict.fromkeys(ropes))
        self.angles = nn.ParameterList(parameter(rope_angles(*each, length)) for each in distinct)
        storing = [n for n, layer in enumerate(shape.layers) if layer.kv_source is None]
        # For each layer, which table of angles and which cache it uses.
        self.wiring = [
            (distinct.index(ropes[n]), storing.index(n if x.kv_source is None else x.kv_source))
            for n, x in enumerate(shape.layers)
        ]

    @property
    def cache_layouts(self) -> list[CacheLayout]:
        return [
            each.layout for each in self.modules() if isinstance(each, Attention) and each.stores
        ]

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns this rank's logits for the output rows, and the caches with the tokens added."""
        updated = list(caches)
        x = self.ops.output_rows(self.hidden_states(batch, updated), batch)
        return self.logits(x), updated

    def logits(self, x: Tensor) -> Tensor:
        logits = self.ops.linear(x, self.embedding.table if self.head is None else self.head)
        return self.ops.soft_cap(logits, cap) if (cap := self.shape.logit_cap) else logits

    def make_layer(self, parts: Parts, index: int) -> nn.Module:
        raise NotImplementedError

    def hidden_states(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        """From the embedding to the last norm. Replaces the entries of `caches`."""
        raise NotImplementedError
