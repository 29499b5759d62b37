"""GLM-4.5 and its successors of the same architecture."""

from dataclasses import replace

from draftwire_engine.config import MoeConfig
from draftwire_engine.layers.attention import AttentionStyle
from draftwire_engine.layers.experts import MoeLayout
from draftwire_engine.models.hf_config import deepseek_experts
from draftwire_engine.models.llama import Llama
from draftwire_engine.models.mtp import MtpLayout


class Glm4Moe(Llama):
    reads_attention_bias = True
    partial_rotary = True
    moe_layout = MoeLayout(shared_expert="shared_experts")

    @property
    def style(self) -> AttentionStyle:
        source = self.source
        return AttentionStyle(has_bias=source.attention_bias, norms_heads=source.use_qk_norm)

    def _moe(self, index: int) -> MoeConfig | None:
        return None if index < self.source.first_k_dense_replace else self._experts()

    def _experts(self) -> MoeConfig:
        return deepseek_experts(self.source)

    def mtp(self) -> MtpLayout:
        layers = self.config.layers
        name = f"{self.prefix}.layers.{len(layers)}"
        return MtpLayout.deepseek(replace(layers[-1], moe=self._experts()), name)

    @property
    def unneeded(self) -> str:
        """The MTP layers, which only a drafter reads, are numbered on from the last layer."""
        first = len(self.config.layers)
        # A config may say 0 only to turn a stored layer off.
        count = getattr(self.source, "num_nextn_predict_layers", 0) or 1
        indices = "|".join(map(str, range(first, first + count)))
        return rf"{super().unneeded}|^model\.layers\.({indices})\."
