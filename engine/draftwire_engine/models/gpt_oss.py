"""gpt-oss: experts with biases and a clamped activation, and attention with sinks."""

from dataclasses import replace

from draftwire_engine.config import Activation, ModelConfig, MoeConfig
from draftwire_engine.layers.attention import AttentionStyle
from draftwire_engine.layers.experts import MoeLayout
from draftwire_engine.models.hf_config import local_experts, windows_by_type
from draftwire_engine.models.llama import Llama
from draftwire_engine.unsupported import refuse_if


class GptOss(Llama):
    reads_attention_bias = True
    moe_layout = MoeLayout(router="router", is_transposed=True, interleaves=True, has_biases=True)

    @property
    def style(self) -> AttentionStyle:
        has_bias = self.source.attention_bias
        return AttentionStyle(has_bias=has_bias, has_output_bias=has_bias, has_sinks=True)

    def _configure(self) -> ModelConfig:
        for name, in_kernels in (("swiglu_alpha", 1.702), ("swiglu_limit", 7)):
            value = getattr(self.source, name, in_kernels)
            refuse_if(f"{name} {value}", value != in_kernels)
        return replace(super()._configure(), activation=Activation.SWIGLU_OAI)

    def _windows(self) -> list[int]:
        return windows_by_type(self.source)

    def _moe(self, index: int) -> MoeConfig:
        return local_experts(self.source)
