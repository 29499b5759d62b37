"""Reads the configs that the libraries for training heads write."""

import logging
from collections.abc import Callable, Sequence

from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from draftwire_draft.heads.interface import Fields, require_same
from draftwire_engine.config import ModelConfig
from draftwire_engine.layers.attention import Attention, AttentionStyle
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.mlp import Mlp
from draftwire_engine.layers.norm import Norm
from draftwire_engine.models.decoder import DecoderLayer
from draftwire_engine.models.family import Family
from draftwire_engine.models.gemma4 import Gemma4
from draftwire_engine.models.hf_config import alike_layers, architecture_in, model_config
from draftwire_engine.unsupported import refuse_if

logger = logging.getLogger(__name__)

# These change a head's arithmetic in vLLM or SpecForge. We implement only the listed values.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "add_swa_attention_sink_bias": (False,),
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "attn_logit_softcapping": (),
    "is_neox_style": (True,),
    "logit_scale": (1,),
    "projector_type": ("dspark",),
    "pure_draft_prefix_len": (0,),
    "swa_window_size": (),
    "use_aux_hidden_state": (True,),
    "use_swa": (False,),
}


def is_speculators(fields: Fields) -> bool:
    return bool(fields.get("speculators_model_type"))


def settings_of(fields: Fields) -> Fields:
    """Gathers a head's settings, wherever its config nests them. A null one counts as absent."""
    places = fields, fields.get("eagle_config") or {}, fields.get("dflash_config") or {}
    return {key: value for each in places for key, value in each.items() if value is not None}


class Layers:
    """A head's own decoder layers: those of Llama, of Qwen3 or, from DeepSpec, of Gemma 4."""

    def __init__(self, fields: Fields, target: Family) -> None:
        own = dict(fields["transformer_layer_config"] if is_speculators(fields) else fields)
        model_type = own.pop("model_type", None)
        is_gemma = architecture_in(fields).startswith("Gemma4")
        if not is_gemma and model_type != "qwen3":
            model_type = "llama"
        self.source = source = AutoConfig.for_model(model_type, **own)
        source.standardize_rope_params()
        settings = settings_of(fields)
        for name, supported in _SUPPORTED_VALUES.items():
            if name in settings:
                refuse_if(f"{name} {settings[name]}", settings[name] not in supported)
        _check_target(settings, source, target)
        self._gemma = None
        if is_gemma:
            for name in ("num_kv_shared_layers", "hidden_size_per_layer_input"):
                refuse_if(name, getattr(source, name, 0))
            self._gemma = Gemma4(source)
        self.embedding_scale = self._gemma.embedding_scale if self._gemma else 1.0

    def config(self, windows: list[int]) -> ModelConfig:
        if self._gemma:
            return self._gemma.config
        return model_config(self.source, alike_layers(self.source, windows))

    def build(
        self,
        loader: Loader,
        name: str,
        config: ModelConfig,
        index: int,
        style: AttentionStyle,
        attention_inputs: int = 0,
    ) -> DecoderLayer[Attention]:
        if self._gemma:
            return self._gemma.load_layer(loader, name, config.layers[index], attention_inputs)
        norm = Norm(loader, f"{name}.input_layernorm", config)
        return llama_layer(loader, name, config, index, style, norm, attention_inputs)


def llama_layer(
    loader: Loader,
    name: str,
    config: ModelConfig,
    index: int,
    style: AttentionStyle,
    input_norm: Callable[..., Tensor],
    attention_inputs: int = 0,
) -> DecoderLayer[Attention]:
    layer = config.layers[index]
    return DecoderLayer(
        ops=loader.ops,
        input_norm=input_norm,
        mixer=Attention(loader, f"{name}.self_attn", config, layer, style, attention_inputs),
        mlp_norm=Norm(loader, f"{name}.post_attention_layernorm", config),
        mlp=Mlp(loader, f"{name}.mlp", config, layer.intermediate_size),
    )


def _check_target(settings: Fields, source: PreTrainedConfig, target: Family) -> None:
    actual = target.config
    hidden_size = settings.get("target_hidden_size", source.hidden_size)
    require_same("hidden size", hidden_size, actual.hidden_size)
    require_same("vocabulary", source.vocab_size, actual.vocab_size)
    require_same("number of layers", settings.get("num_target_layers"), len(actual.layers))
    # speculators' older training script wrote LlamaForCausalLM here, whatever the target was.
    verifier = settings.get("speculators_config", {}).get("verifier") or {}
    if (named := verifier.get("architectures")) and named != target.architectures:
        logger.warning(
            "the head's config names its target as %s, not %s; its shapes fit, so it is loaded, "
            "but it will draft badly if it was trained for another model",
            named,
            target.architectures,
        )


def default_aux_layers(target: Family) -> list[int]:
    """By default EAGLE-3 reads a low, a middle and a high layer."""
    layers = len(target.config.layers)
    return [2, layers // 2, layers - 3]


def refuse_last_output(aux_layers: Sequence[int], target: Family) -> None:
    """A target sends its last hidden state after the final norm; these heads expect it before."""
    refuse_if("the last layer's output, before its norm", len(target.config.layers) in aux_layers)


def style_of(loader: Loader, layer: str) -> AttentionStyle:
    """Goes by the tensors, since a head with Qwen's layers often has a Llama's config."""
    return AttentionStyle(
        has_bias=loader.weights.has(f"{layer}.self_attn.q_proj.bias"),
        norms_heads=loader.weights.has(f"{layer}.self_attn.q_norm.weight"),
    )
