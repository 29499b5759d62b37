"""Qwen2 and Qwen3, Llamas whose layers may have a sliding window, and their descendants."""

from draftwire_engine.config import MoeConfig
from draftwire_engine.layers.attention import AttentionStyle
from draftwire_engine.layers.experts import MoeLayout
from draftwire_engine.models.family import WRAPPED_PREFIX
from draftwire_engine.models.hf_config import windows_by_type
from draftwire_engine.models.llama import Llama


class Qwen2(Llama):
    style = AttentionStyle(has_bias=True)

    def _windows(self) -> list[int]:
        return windows_by_type(self.source)


class MiMo(Qwen2):
    """MiMo-7B is a Qwen2 with an MTP layer, which is not read."""

    @property
    def unneeded(self) -> str:
        return rf"{super().unneeded}|^model\.mtp_layers\."


class Qwen3(Qwen2):
    style = AttentionStyle(norms_heads=True)


class Qwen3Moe(Qwen3):
    def _windows(self) -> list[int]:
        return [self.source.sliding_window or 0] * int(self.source.num_hidden_layers)

    def _moe(self, index: int) -> MoeConfig | None:
        source = self.source
        is_dense = index in source.mlp_only_layers or (index + 1) % source.decoder_sparse_step
        if is_dense or not source.num_experts:
            return None
        return MoeConfig(
            source.num_experts,
            source.num_experts_per_tok,
            source.moe_intermediate_size,
            self._renormalizes(),
        )

    def _renormalizes(self) -> bool:
        return bool(self.source.norm_topk_prob)


class Qwen3Vl(Qwen3):
    """Only its text model is read. For text, the three axes of its rope agree: it is plain rope."""

    prefix = WRAPPED_PREFIX

    def _windows(self) -> list[int]:
        return [0] * int(self.source.num_hidden_layers)

    @property
    def unneeded(self) -> str:
        return rf"{super().unneeded}|^model\.visual\."


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    moe_layout = MoeLayout(is_transposed=True)

    def _renormalizes(self) -> bool:
        return True  # transformers' model does not read `norm_topk_prob`.
