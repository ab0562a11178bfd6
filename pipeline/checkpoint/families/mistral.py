"""Mistral: Llama with a sliding window."""

from pipeline.checkpoint.architecture import Architecture
from pipeline.checkpoint.families.common import DecoderConfig, LayerType, Size


class Mistral(DecoderConfig, kw_only=True):
    """transformers' MistralConfig."""

    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096
    layer_types: list[LayerType] | None = None

    def architecture(self) -> Architecture:
        windows = [self.sliding_window] * self.num_hidden_layers
        if self.layer_types:
            windows = self.windows(self.layer_types, self.sliding_window)
        return self.assemble([self.layer(window) for window in windows])
