"""What surrounds any family's layers: the embedding, RoPE's tables, the caches and the head."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from pipeline.checkpoint.architecture import Architecture
from pipeline.checkpoint.tensors import HEAD
from pipeline.engine_proc.models.layers import Attention, Embedding, LayerBuilder, Norm
from pipeline.engine_proc.models.ops import Batch, CacheLayout, Ops, parameter
from pipeline.engine_proc.models.rope import rope_angles
from pipeline.engine_proc.models.weights import Weights


class Decoder(nn.Module):
    """No parameter is registered twice: Neuron finds each one by its name."""

    def __init__(self, ops: Ops, weights: Weights, arch: Architecture, length: int) -> None:
        super().__init__()
        self.ops, self.arch = ops, arch
        builder, prefix = LayerBuilder(ops, weights, arch), arch.prefix
        self.layers = nn.ModuleList(self.make_layer(builder, n) for n in range(len(arch.layers)))
        self.norm = Norm(builder, f"{prefix}.norm")

        table, self.head = f"{prefix}.embed_tokens.weight", None
        if arch.tied_head:  # the one matrix is stored under either name, or under both
            table = HEAD if HEAD in weights and table not in weights else table
            weights.skip(HEAD)
        self.embedding = Embedding(builder, table, arch.hidden_size)
        if not arch.tied_head:
            sizes, mine = [arch.vocab_size, arch.hidden_size], weights.part(arch.vocab_size)
            self.head = ops.matrix(weights.matrix(HEAD, sizes, mine))

        ropes = [(layer.rope, layer.head_size) for layer in arch.layers]
        distinct = list(dict.fromkeys(ropes))
        self.angles = nn.ParameterList(parameter(rope_angles(*each, length)) for each in distinct)
        self._attentions = [each for each in self.modules() if isinstance(each, Attention)]
        # For each layer, which table of angles and which cache it uses.
        self.wiring = [
            (distinct.index(rope), attention.cache_index)
            for rope, attention in zip(ropes, self._attentions, strict=True)
        ]

    @property
    def cache_layouts(self) -> list[list[CacheLayout]]:
        """For each cache, the layers that store their keys and values in it."""
        layouts = defaultdict(list)
        for each in self._attentions:
            if each.stores:
                layouts[each.cache_index].append(each.layout)
        return [layouts[index] for index in range(len(layouts))]

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns this rank's logits for the output rows, and the caches with the tokens added."""
        updated = list(caches)
        x = self.ops.output_rows(self.hidden_states(batch, updated), batch)
        return self.logits(x), updated

    def logits(self, x: Tensor) -> Tensor:
        logits = self.ops.linear(x, self.embedding.table if self.head is None else self.head)
        return self.ops.soft_cap(logits, cap) if (cap := self.arch.logit_cap) else logits

    def make_layer(self, builder: LayerBuilder, index: int) -> nn.Module:
        raise NotImplementedError

    def hidden_states(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        """From the embedding to the last norm. Replaces the entries of `caches`."""
        raise NotImplementedError
