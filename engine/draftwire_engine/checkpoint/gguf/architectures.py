"""Turns the metadata of each architecture back into the config.json that it was converted from."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gguf import ExpertGatingFuncType

from draftwire_engine.checkpoint.gguf.blocks import FLOATS
from draftwire_engine.checkpoint.gguf.metadata import Metadata
from draftwire_engine.checkpoint.gguf.rope import long_rope, original_context, rope_parameters
from draftwire_engine.checkpoint.gguf.types import Kind, Type
from draftwire_engine.unsupported import refuse_if

Fields = dict[str, Any]
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA_3_27B_LAYERS = 62


def _common(meta: Metadata) -> Fields:
    if "token_embd.weight" not in meta.tensors:
        raise ValueError("it has no tensor token_embd.weight")
    vocab_size = meta.tensors["token_embd.weight"].shape[0]
    meta.expect("vocab_size", vocab_size)
    meta.expect("attention.causal", True)
    # These concern images, for which Qwen's three rotary positions differ.
    meta.ignore("rope.dimension_sections")
    meta.ignore("n_deepstack_layers")
    return {
        "vocab_size": vocab_size,
        "hidden_size": meta["embedding_length"],
        "num_hidden_layers": _layer_count(meta),
        "num_attention_heads": meta["attention.head_count"],
        "max_position_embeddings": meta["context_length"],
        "rms_norm_eps": _norm_epsilon(meta),
        "tie_word_embeddings": "output.weight" not in meta.tensors,
        "dtype": str(_dtype(meta)).removeprefix("torch."),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _norm_epsilon(meta: Metadata) -> Any:
    """Nemotron-H's config names it as a LayerNorm's, and so may its file."""
    key = "attention.layer_norm_rms_epsilon"
    return meta.get(key, meta.get("attention.layer_norm_epsilon")) or meta[key]


def _layer_count(meta: Metadata) -> int:
    return int(meta["block_count"] - meta.get("nextn_predict_layers", 0))


def _dtype(meta: Metadata) -> torch.dtype:
    """Chooses the commoner 16-bit type, since routers and norms are f32 in every file."""
    sizes = Counter[Kind]()
    for each in meta.tensors.values():
        sizes[each.type] += each.nbytes
    if set(sizes) == {Type.F32}:
        return torch.float32
    return FLOATS[max((Type.BF16, Type.F16), key=lambda kind: sizes[kind])]


def _attention(
    meta: Metadata, rope: Fields | None = None, *, rotates_part: bool = False, kv_heads: int = 0
) -> Fields:
    heads, rope = meta["attention.head_count"], rope or rope_parameters(meta)
    head_dim = meta.get("attention.key_length") or meta["embedding_length"] // heads
    meta.expect("attention.value_length", head_dim)
    if rotates_part:
        rope["partial_rotary_factor"] = meta["rope.dimension_count"] / head_dim
    elif meta.architecture.startswith("nemotron_h"):  # It has no rope, and any value here.
        meta.ignore("rope.dimension_count")
    else:
        meta.expect("rope.dimension_count", head_dim)
    return {
        "num_key_value_heads": kv_heads or meta.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rope_parameters": rope,
    }


def _has_attention_bias(meta: Metadata) -> bool:
    return any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in meta.tensors)


def _dense(meta: Metadata) -> Fields:
    return _attention(meta) | {"intermediate_size": meta["feed_forward_length"]}


def _experts(meta: Metadata, count: str = "num_local_experts") -> Fields:
    return {count: meta["expert_count"], "num_experts_per_tok": meta["expert_used_count"]}


def _llama(meta: Metadata) -> Fields:
    """Mistral and Mixtral are stored as Llamas too, without their sliding window."""
    if meta.get("expert_count"):
        return _dense(meta) | _experts(meta) | {"model_type": "mixtral"}
    meta.ignore("expert_used_count")
    return _dense(meta)


def _mistral3(meta: Metadata) -> Fields:
    fields: Fields = _dense(meta) | {"sliding_window": None}
    if (beta := meta.get("attention.temperature_scale")) is None:
        return fields | {"model_type": "mistral"}
    fields["rope_parameters"] |= {
        "llama_4_scaling_beta": beta,
        "original_max_position_embeddings": original_context(meta),
        "mscale": 1.0,
        "mscale_all_dim": meta.get("rope.scaling.yarn_log_multiplier", 0.0),
    }
    return fields


def _smollm3(meta: Metadata) -> Fields:
    """In older files, which do not say, every fourth layer has no rope."""
    usual = [(index + 1) % 4 > 0 for index in range(_layer_count(meta))]
    return _dense(meta) | {
        "no_rope_layers": [*map(int, meta.each("attention.rope_pattern", usual))]
    }


def _phi3(meta: Metadata) -> Fields:
    return _attention(meta, long_rope(meta), rotates_part=True) | {
        "intermediate_size": meta["feed_forward_length"],
        "sliding_window": meta.get("attention.sliding_window") or None,
        "original_max_position_embeddings": original_context(meta),
    }


def _qwen3_moe(meta: Metadata) -> Fields:
    return (_attention(meta) | _experts(meta, "num_experts")) | {
        "intermediate_size": meta.get("feed_forward_length", 0),
        "moe_intermediate_size": meta["expert_feed_forward_length"],
        "norm_topk_prob": True,
    }


def _granite(meta: Metadata) -> Fields:
    """Granite 4 is stored under the older architectures if it has no Mamba layer."""
    if meta.get("ssm.conv_kernel"):
        return _granite_hybrid(meta)
    meta.expect("rope.scaling.finetuned", True)  # Here, false turns rope off.
    return _granite_scales(meta, _dense(meta))


def _granite_scales(meta: Metadata, fields: Fields) -> Fields:
    return fields | {
        "attention_multiplier": meta.get("attention.scale") or fields["head_dim"] ** -0.5,
        "embedding_multiplier": meta.get("embedding_scale") or 1.0,
        "residual_multiplier": meta.get("residual_scale") or 1.0,
        "logits_scaling": meta["logit_scale"],
        "attention_bias": _has_attention_bias(meta),
    }


def _granite_moe(meta: Metadata) -> Fields:
    return _granite(meta) | _experts(meta)


def _mamba_hybrid(meta: Metadata) -> Fields:
    """Reads what Granite 4 and Nemotron-H share. A layer without attention has no KV heads."""
    kv_heads = max(meta.each("attention.head_count_kv"))
    return _attention(meta, kv_heads=kv_heads or 1) | {
        "mamba_d_conv": meta["ssm.conv_kernel"],
        "mamba_n_groups": meta["ssm.group_count"],
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in meta.tensors),
    }


def _layer_kinds(meta: Metadata) -> list[str]:
    """A layer of Granite 4 has an MLP too, so its mixer is looked for first."""
    kinds = {"ssm_in": "linear_attention", "attn_output": _FULL, "ffn_gate_inp": "moe"}
    return [
        next((kind for x, kind in kinds.items() if f"blk.{i}.{x}.weight" in meta.tensors), "mlp")
        for i in range(_layer_count(meta))
    ]


def _granite_hybrid(meta: Metadata) -> Fields:
    return _granite_scales(meta, _mamba_hybrid(meta)) | {
        "model_type": "granitemoehybrid",
        "layer_types": _layer_kinds(meta),
        "position_embedding_type": "rope" if meta.get("rope.scaling.finetuned", True) else "nope",
        "intermediate_size": meta["feed_forward_length"],
        "shared_intermediate_size": meta["expert_shared_feed_forward_length"],
        "num_local_experts": meta.get("expert_count", 0),
        "num_experts_per_tok": meta.get("expert_used_count", 0),
        "mamba_n_heads": meta["ssm.time_step_rank"],
        "mamba_d_state": meta["ssm.state_size"],
        "mamba_expand": meta["ssm.inner_size"] // meta["embedding_length"],
    }


def _nemotron_h(meta: Metadata) -> Fields:
    epsilon = _norm_epsilon(meta)
    meta.expect("attention.layer_norm_epsilon", epsilon)
    # The converter may take a dense model for one with experts, and then gives its MLPs no size.
    meta.ignore("feed_forward_length")
    sizes = (x.shape[0] for name, x in meta.tensors.items() if name.endswith("ffn_up.weight"))
    return _mamba_hybrid(meta) | {
        "layers_block_type": _layer_kinds(meta),
        "layer_norm_epsilon": epsilon,
        "intermediate_size": max(sizes, default=0),
        "mamba_num_heads": meta["ssm.time_step_rank"],
        "mamba_head_dim": meta["ssm.inner_size"] // meta["ssm.time_step_rank"],
        "ssm_state_size": meta["ssm.state_size"],
    }


def _nemotron_h_moe(meta: Metadata) -> Fields:
    return (_nemotron_h(meta) | _routed_experts(meta)) | {
        "moe_shared_expert_intermediate_size": meta["expert_shared_feed_forward_length"],
        "moe_latent_size": meta.get("moe_latent_size") or None,
    }


def _gpt_oss(meta: Metadata) -> Fields:
    fields = _dense(meta) | _experts(meta)
    meta.expect("expert_feed_forward_length", fields["intermediate_size"])
    meta.expect("rope.freq_base_swa", fields["rope_parameters"]["rope_theta"])
    if fields["rope_parameters"]["rope_type"] == "yarn":  # Older files left gpt-oss's value out.
        fields["rope_parameters"].setdefault("truncate", False)
    return fields | {"sliding_window": meta["attention.sliding_window"]}


def _grouped_experts(meta: Metadata) -> Fields:
    return _routed_experts(meta) | {
        "intermediate_size": meta["feed_forward_length"],
        "first_k_dense_replace": meta.get("leading_dense_block_count", 0),
    }


def _routed_experts(meta: Metadata) -> Fields:
    """Reads the expert settings that DeepSeek V3, GLM-4.5 and Nemotron 3 share."""
    meta.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    return _experts(meta, "n_routed_experts") | {
        "moe_intermediate_size": meta["expert_feed_forward_length"],
        "n_shared_experts": meta["expert_shared_count"],
        "routed_scaling_factor": meta.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": meta.get("expert_weights_norm", False),
        "n_group": meta.get("expert_group_count") or 1,
        "topk_group": meta.get("expert_group_used_count") or 1,
        "num_nextn_predict_layers": meta.get("nextn_predict_layers", 0),
    }


def _glm4_moe(meta: Metadata) -> Fields:
    return (_attention(meta, rotates_part=True) | _grouped_experts(meta)) | {
        "attention_bias": _has_attention_bias(meta),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in meta.tensors,
    }


def _deepseek3(meta: Metadata) -> Fields:
    is_sigmoid = meta.get("expert_gating_func") == ExpertGatingFuncType.SIGMOID
    refuse_if("DeepSeek V2's softmax routing", not is_sigmoid)
    rope, rope_dim = rope_parameters(meta), meta["rope.dimension_count"]
    if scale := round(10 * meta.get("rope.scaling.yarn_log_multiplier", 0), 6):
        rope |= {"mscale": scale, "mscale_all_dim": scale}
    # In newer files the plain keys describe the absorbed form, which has one KV head.
    meta.ignore("attention.head_count_kv")
    key_dim, value_dim = (
        meta.get(f"attention.{each}_length_mla", meta[f"attention.{each}_length"])
        for each in ("key", "value")
    )
    return _grouped_experts(meta) | {
        "num_key_value_heads": meta["attention.head_count"],
        "q_lora_rank": meta.get("attention.q_lora_rank") or None,
        "kv_lora_rank": meta["attention.kv_lora_rank"],
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
        "rope_parameters": rope,
    }


def _minimax_m2(meta: Metadata) -> Fields:
    meta.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    meta.ignore("feed_forward_length")
    return (_attention(meta, rotates_part=True) | _experts(meta)) | {
        "intermediate_size": meta["expert_feed_forward_length"]
    }


def _gemma3(meta: Metadata) -> Fields:
    """A file lacks the attention's scale, and usually the windows' pattern. These are llama.cpp's
    values, which are those of the published models."""
    fields, layers = _dense(meta), _layer_count(meta)
    window = meta.get("attention.sliding_window")
    slides = meta.each("attention.sliding_window_pattern", 6)
    if len(slides) < layers:  # It is a period, whose last layer attends in full.
        slides = [(index + 1) % slides[0] if slides[0] else True for index in range(layers)]
    local_rope = {"rope_type": "default", "rope_theta": meta.get("rope.freq_base_swa", 1e4)}
    width = meta["embedding_length"] // meta["attention.head_count"]
    return fields | {
        "layer_types": [_SLIDING if window and each else _FULL for each in slides],
        "sliding_window": window,
        "query_pre_attn_scalar": width if layers == _GEMMA_3_27B_LAYERS else fields["head_dim"],
        "final_logit_softcapping": meta.get("final_logit_softcapping") or None,
        "rope_parameters": {_SLIDING: local_rope, _FULL: fields["rope_parameters"]},
    }


def _gemma4(meta: Metadata) -> Fields:
    slides = meta.each("attention.sliding_window_pattern")
    kv_heads = meta.each("attention.head_count_kv")
    by_kind = dict(zip(slides, kv_heads * len(slides), strict=False))
    full, sliding = meta["attention.key_length"], meta["attention.key_length_swa"]
    for key in ("attention.value_length", "rope.dimension_count"):
        meta.expect(key, full)
        meta.expect(f"{key}_swa", sliding)
    # A huge divisor stops a pair from turning.
    divisors = meta.read_floats("rope_freqs.weight")
    turning = divisors.count(1)
    least = min(divisors[turning:], default=1e30)
    refuse_if("a rope_freqs.weight that is not proportional rope", least < 1e20)
    widths, first_full = meta.each("feed_forward_length"), slides.index(False)
    fields = {
        "layer_types": [_SLIDING if each else _FULL for each in slides],
        "sliding_window": meta["attention.sliding_window"],
        "head_dim": sliding,
        "global_head_dim": full,
        "num_key_value_heads": by_kind.get(True, kv_heads[0]),
        "num_global_key_value_heads": by_kind[False],
        "attention_k_eq_v": f"blk.{first_full}.attn_k.weight" in meta.tensors
        and f"blk.{first_full}.attn_v.weight" not in meta.tensors,
        "num_kv_shared_layers": meta.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": meta["embedding_length_per_layer_input"],
        "vocab_size_per_layer_input": meta.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": meta.get("final_logit_softcapping"),
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": meta.get("rope.freq_base_swa", 1e4)},
            _FULL: {
                "rope_type": "proportional",
                "rope_theta": meta["rope.freq_base"],
                "partial_rotary_factor": turning / len(divisors),
            },
        },
    }
    experts = {
        "num_experts": meta.get("expert_count"),
        "top_k_experts": meta.get("expert_used_count"),
        "moe_intermediate_size": meta.get("expert_feed_forward_length"),
    }
    return fields | (experts | {"enable_moe_block": True} if experts["num_experts"] else {})


def _qwen35(meta: Metadata) -> Fields:
    interval, layers = meta.get("full_attention_interval", 4), _layer_count(meta)
    recurs = meta.each("attention.recurrent_layers", [(i + 1) % interval for i in range(layers)])
    return _attention(meta, rotates_part=True) | {
        "intermediate_size": meta.get("feed_forward_length", 0),
        "layer_types": ["linear_attention" if each else _FULL for each in recurs[:layers]],
        "linear_conv_kernel_dim": meta["ssm.conv_kernel"],
        "linear_num_key_heads": meta["ssm.group_count"],
        "linear_num_value_heads": meta["ssm.time_step_rank"],
        "linear_key_head_dim": meta["ssm.state_size"],
        "linear_value_head_dim": meta["ssm.inner_size"] // meta["ssm.time_step_rank"],
        "mtp_num_hidden_layers": meta.get("nextn_predict_layers", 0),
    }


def _qwen35_moe(meta: Metadata) -> Fields:
    return (_qwen35(meta) | _experts(meta, "num_experts")) | {
        "moe_intermediate_size": meta["expert_feed_forward_length"],
        "shared_expert_intermediate_size": meta["expert_shared_feed_forward_length"],
    }


class Architecture(NamedTuple):
    model_type: str
    fields: Callable[[Metadata], Fields]
    # The converter reorders q and k, so that rope turns neighbours and not a head's two halves.
    permutes_qk: bool = False
    shifts_norms: bool = False  # It adds the 1 that the model would add to a norm's weights.
    tiles_value_heads: bool = False  # See `delta_net_sources`.


# The keys are values of `general.architecture`. A multimodal model's file has only its text model.
ARCHITECTURES = {
    "llama": Architecture("llama", _llama, permutes_qk=True),
    "mistral3": Architecture("ministral3", _mistral3, permutes_qk=True),
    "granite": Architecture("granite", _granite, permutes_qk=True),
    "granitemoe": Architecture("granitemoe", _granite_moe, permutes_qk=True),
    "smollm3": Architecture("smollm3", _smollm3, permutes_qk=True),
    "phi3": Architecture("phi3", _phi3),
    "granitehybrid": Architecture("granitemoehybrid", _granite_hybrid, permutes_qk=True),
    "nemotron_h": Architecture("nemotron_h", _nemotron_h, permutes_qk=True),
    "nemotron_h_moe": Architecture("nemotron_h", _nemotron_h_moe, permutes_qk=True),
    "qwen2": Architecture("qwen2", _dense),
    "qwen3": Architecture("qwen3", _dense),
    "qwen3vl": Architecture("qwen3", _dense),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen3vlmoe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen35": Architecture("qwen3_5_text", _qwen35, shifts_norms=True, tiles_value_heads=True),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", _qwen35_moe, shifts_norms=True, tiles_value_heads=True
    ),
    # Qwen3-Next computes what Qwen3.5 does, and the converter splits its projections alike.
    "qwen3next": Architecture("qwen3_5_moe_text", _qwen35_moe, shifts_norms=True),
    "gemma3": Architecture("gemma3_text", _gemma3, shifts_norms=True),
    "gemma4": Architecture("gemma4_text", _gemma4),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "glm4moe": Architecture("glm4_moe", _glm4_moe),
    "deepseek2": Architecture("deepseek_v3", _deepseek3),
    "minimax-m2": Architecture("minimax_m2", _minimax_m2),
}
# An unsupported model needs one of these features if one of its keys starts like this.
_FEATURES = {
    "an encoder": "decoder_start_token_id",
    "pooled outputs": "pooling_type",
    "its kind of state space layer": "ssm.",
    "RWKV layers": "wkv.",
    "short convolutions": "shortconv.",
    "soft-capped attention scores": "attn_logit_softcapping",
    "ALiBi": "attention.max_alibi_bias",
}


def config_fields(meta: Metadata) -> Fields:
    if not (architecture := ARCHITECTURES.get(meta.architecture)):
        raise ValueError(
            f"it has the architecture {meta.architecture}, for which draftwire lacks "
            + _what_is_missing(meta)
        )
    fields = {"model_type": architecture.model_type} | _common(meta) | architecture.fields(meta)
    meta.refuse_unread()
    return fields


def _what_is_missing(meta: Metadata) -> str:
    missing = [name for name, key in _FEATURES.items() if meta.uses(key)]
    return " and ".join(missing) or "a model family or its GGUF layout"
