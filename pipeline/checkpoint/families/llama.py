"""Llama 2 and 3.x, and models of the same architecture such as SmolLM2."""

from pipeline.checkpoint.architecture import Architecture
from pipeline.checkpoint.families.common import DecoderConfig


class Llama(DecoderConfig, kw_only=True):
    """transformers' LlamaConfig."""

    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: None = None  # only Mistral has one

    def architecture(self) -> Architecture:
        layers, bias = [self.layer()] * self.num_hidden_layers, self.attention_bias
        return self.assemble(layers, qkv_bias=bias, out_bias=bias, mlp_bias=self.mlp_bias)
