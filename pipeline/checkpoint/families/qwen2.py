"""Qwen2 and 2.5: Llama with a bias on Q, K and V, and perhaps a window on the later layers."""

from pipeline.checkpoint.architecture import Architecture, Layer
from pipeline.checkpoint.families.common import DecoderConfig, LayerType, Size


class Qwen2(DecoderConfig, kw_only=True):
    """transformers' Qwen2Config."""

    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: list[LayerType] | None = None

    def layers(self) -> list[Layer]:
        window = self.sliding_window if self.use_sliding_window else None
        first = self.max_window_layers
        windows = [window if index >= first else None for index in range(self.num_hidden_layers)]
        if self.layer_types:
            windows = self.windows(self.layer_types, window)
        return [self.layer(window) for window in windows]

    def architecture(self) -> Architecture:
        return self.assemble(self.layers(), qkv_bias=True)
