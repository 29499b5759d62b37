"""Small random checkpoints, saved by transformers itself."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 330
EOS = 0
CORPUS = "the quick brown fox jumps over the lazy dog, and then the slow green turtle walks home"
CHAT_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'robot' %}{{ raise_exception('no robots: ' + m.content) }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "[assistant]{{ opening }}"
)


SLIDING, FULL = "sliding_attention", "full_attention"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
GEMMA = {
    "family": "gemma4_text",
    "hidden_size": 64,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "pad_token_id": EOS,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
GRANITE = {
    "head_dim": 12,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
HYBRID_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 24,
}
NEMOTRON = {
    "family": "nemotron_h",
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "M-*M",
    "n_groups": 2,
    "mamba_num_heads": 4,
    "mamba_head_dim": 48,
    "ssm_state_size": 32,
    "chunk_size": 16,
    "pad_token_id": None,
}
GRANITE_4 = GRANITE | {
    "family": "granitemoehybrid",
    "hidden_size": 64,
    "layer_types": ["linear_attention", FULL],
    "shared_intermediate_size": 56,
    "mamba_n_heads": 4,
    "mamba_d_state": 32,
    "mamba_chunk_size": 16,
}
SHORT_YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 10 for index in range(6)],
    "long_factor": [1.0 + index for index in range(6)],
}
PHI = {"family": "phi3", "hidden_size": 96, "head_dim": 16, "pad_token_id": None}
FAMILIES = {
    "smollm3": {"family": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None},
    "phi3": PHI | {"sliding_window": 20},
    "phi4-mini": PHI | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 256},
    "gemma3": {
        "family": "gemma3_text",
        "hidden_size": 144,  # Its root is exact in bf16, so the f32 oracle has the same scale.
        "sliding_window": 9,
        "layer_types": [SLIDING, FULL],
        "query_pre_attn_scalar": 40,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "mistral": {"family": "mistral", "sliding_window": 20},
    "mistral-mixed": {"family": "mistral", "sliding_window": 20, "layer_types": [FULL, SLIDING]},
    "qwen2": {"family": "qwen2", **QWEN_WINDOW},
    "qwen3": {"family": "qwen3", **QWEN_WINDOW},
    "qwen3.5": {"family": "qwen3_5_text", **HYBRID},
    "ministral3": {
        "family": "ministral3",
        "rope_parameters": SHORT_YARN | {"llama_4_scaling_beta": 0.1},
    },
    "granite": {"family": "granite", "attention_bias": True, **GRANITE},
    "granite4": GRANITE_4 | {"num_local_experts": 0, "tie_word_embeddings": True},
    "nemotron-h": NEMOTRON,
    "gemma4-small": GEMMA
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "final_logit_softcapping": 5.0,
    },
    "gemma4-unified": GEMMA | {"family": "gemma4_unified_text", "layer_types": [SLIDING, FULL]},
    "gemma4-large": GEMMA
    | {
        "layer_types": [SLIDING, FULL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
    },
}
MOE_FAMILIES = {
    "mixtral": {"family": "mixtral", "sliding_window": 20, **EXPERTS},
    "qwen3-moe": {
        "family": "qwen3_moe",
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "mlp_only_layers": [0],
    },
    "qwen3.5-moe": {"family": "qwen3_5_moe_text", **HYBRID, **HYBRID_EXPERTS},
    "qwen3-next": {"family": "qwen3_next", "mlp_only_layers": [1], **HYBRID, **HYBRID_EXPERTS},
    "granite-moe": {"family": "granitemoe", **GRANITE, **EXPERTS},
    "granite4-moe": GRANITE_4 | EXPERTS,
    "nemotron-3": NEMOTRON
    | {
        "hybrid_override_pattern": "ME*E",
        "n_routed_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "moe_shared_expert_intermediate_size": 56,
        "moe_latent_size": 32,
        "routed_scaling_factor": 2.5,
    },
    "gpt-oss": {
        "family": "gpt_oss",
        "sliding_window": 20,
        "rope_parameters": SHORT_YARN | {"truncate": False},
        **EXPERTS,
    },
    "glm4-moe": {
        "family": "glm4_moe",
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
    },
    "deepseek": {
        "family": "deepseek_v3",
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 24,
        "kv_lora_rank": 32,
        "q_lora_rank": 40,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": SHORT_YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    },
    "minimax-m2": {"family": "minimax_m2", "rotary_dim": 8, **EXPERTS},
    "gemma4-moe": FAMILIES["gemma4-large"]
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40},
}
# Rounding may choose another token at a near tie, so these do not suit every family's tests.
SPARSE_FAMILIES = {
    "glm-5": MOE_FAMILIES["deepseek"]
    | {"family": "glm_moe_dsa", "indexer_types": ["full", "shared"]}
    | {"index_topk": 12, "index_n_heads": 12, "index_head_dim": 32}
}


def train_tokenizer(corpus=CORPUS):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    return tokenizer


def random_llama(**overrides):
    return random_model("llama", **overrides)


def random_model(family, **overrides):
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = randomized(
        AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **deepcopy(settings | overrides))
        )
    )
    # With a logit of zero among hundreds of random ones, answers end only where a test says.
    if not model.config.tie_word_embeddings:
        model.lm_head.weight[EOS] = 0
    return model


def randomized(model):
    """Also in the tensors that start as ones or zeros, which would hide their misuse."""
    for name, weight in model.eval().requires_grad_(False).state_dict().items():
        if "norm" in name or "scal" in name or name.endswith(".D"):
            weight.uniform_(0.5, 1.5)
        elif "e_score" in name:  # Small, or every row would choose the same experts.
            weight.normal_(std=0.1)
        elif "bias" in name or "sinks" in name:
            weight.normal_()
    return model


def random_family(name, **overrides):
    model = random_model(**(FAMILIES | MOE_FAMILIES | SPARSE_FAMILIES)[name] | overrides)
    for key, weight in model.state_dict().items():
        if "norm" in key and name == "gemma3":
            weight -= 1  # These are centred on zero.
        elif "q_norm" in key and "gemma" in name:  # Its scores are unscaled.
            weight *= 0.3
        elif "A_log" in key:  # As initialized, a state would forget within a few tokens.
            weight.copy_(torch.linspace(-5, 0, len(weight)))
        elif (
            "norm" in key
            and "linear_attn" not in key
            and hasattr(model.config, "linear_key_head_dim")
        ):
            weight -= 1  # These are centred on zero.
    return model


def blurred(model):
    """A draft that agrees with `model` often, but not always."""
    torch.manual_seed(1)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.01
    return model


def save(model, folder, *, corpus=CORPUS, dtype=torch.bfloat16, **save_options):
    model.to(dtype).save_pretrained(folder, **save_options)
    if corpus:
        PreTrainedTokenizerFast(
            tokenizer_object=train_tokenizer(corpus), eos_token="<eos>", chat_template=CHAT_TEMPLATE
        ).save_pretrained(folder)
    return str(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_tensors(folder, changes, filename="model.safetensors"):
    """A tensor of None is left out."""
    path = Path(folder, filename)
    tensors = load_file(path) | changes
    tensors = {name: each.clone() for name, each in tensors.items() if each is not None}
    save_file(tensors, path, {"format": "pt"})


def to_pickle(folder, **options):
    """Replaces the safetensors files, and any index, with their `pytorch_model.bin` forms."""

    def renamed(name):
        return "pytorch_" + name.replace(".safetensors", ".bin")

    for path in list(Path(folder).glob("model*.safetensors*")):
        if path.suffix == ".json":
            shards = json.loads(path.read_text())["weight_map"]
            weight_map = {name: renamed(shard) for name, shard in shards.items()}
            edit_json(path.with_name(renamed(path.name)), metadata={}, weight_map=weight_map)
        else:
            torch.save(load_file(path), path.with_name(renamed(path.name)), **options)
        path.unlink()
    return str(folder)


def with_tools(folder, markers=None):
    """A Hermes-style checkpoint, whose tags are plain text, "added" tokens or "special" ones."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=train_tokenizer(), eos_token="<eos>", chat_template=TOOL_TEMPLATE
    )
    if markers:
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=markers == "special")
    tokenizer.save_pretrained(folder)
    return save(random_llama(max_position_embeddings=2048), folder, corpus=None)


def trained(base, folder):
    """Copies a checkpoint, and changes every one of its tensors."""
    shutil.copytree(base, folder)
    tensors = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: each * 1.0625 for name, each in tensors.items()})
    return str(folder)
