"""Reads the configs that the libraries for training heads write."""

from collections.abc import Sequence

from transformers import AutoConfig, PreTrainedConfig

from draftwire_draft.heads.interface import Fields, require_same
from draftwire_engine.config import refuse_if
from draftwire_engine.loader import Loader
from draftwire_engine.models.family import Family
from draftwire_engine.models.layers import AttentionStyle


def is_speculators(fields: Fields) -> bool:
    return bool(fields.get("speculators_model_type"))


def settings_of(fields: Fields) -> Fields:
    """Those of the head, wherever they are nested. A null one counts as absent."""
    places = fields, fields.get("eagle_config") or {}, fields.get("dflash_config") or {}
    return {key: value for each in places for key, value in each.items() if value is not None}


def layer_config(fields: Fields, target: Family) -> PreTrainedConfig:
    """That of the head's own layers, once all that it says of its target has been checked."""
    own = fields["transformer_layer_config"] if is_speculators(fields) else fields
    kind = "qwen3" if own.get("model_type") == "qwen3" else "llama"
    config = AutoConfig.for_model(kind, **{key: own[key] for key in own.keys() - {"model_type"}})
    settings, actual = settings_of(fields), target.config
    verifier = settings.get("speculators_config", {}).get("verifier") or {}
    require_same("architecture", verifier.get("architectures") or None, target.architectures)
    require_same(
        "hidden size", settings.get("target_hidden_size", config.hidden_size), actual.hidden_size
    )
    require_same("vocabulary", config.vocab_size, actual.vocab_size)
    require_same("number of layers", settings.get("num_target_layers"), len(actual.layers))
    return config


def default_aux_layers(target: Family) -> list[int]:
    layers = len(target.config.layers)
    return [2, layers // 2, layers - 3]


def refuse_last_output(aux_layers: Sequence[int], target: Family) -> None:
    """A target sends that state only after its final norm, which is not what these heads mean."""
    refuse_if("the last layer's output, before its norm", len(target.config.layers) in aux_layers)


def style_of(loader: Loader, layer: str) -> AttentionStyle:
    """By the tensors, since a head for a Qwen often calls itself a Llama."""
    return AttentionStyle(
        has_bias=loader.weights.has(f"{layer}.self_attn.q_proj.bias"),
        norms_heads=loader.weights.has(f"{layer}.self_attn.q_norm.weight"),
    )
