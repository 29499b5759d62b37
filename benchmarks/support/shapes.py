"""The shapes of published models, for running on dummy weights with no files and no network."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig


def _llama_3(
    hidden: int, inner: int, layers: int, rope_factor: float, tied: bool
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": tied,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


LLAMA_3_1_8B = _llama_3(4096, 14336, 32, rope_factor=8.0, tied=False)
LLAMA_3_2_1B = _llama_3(2048, 8192, 16, rope_factor=32.0, tied=True)
LLAMA_3_1_8B_FP8 = LLAMA_3_1_8B | {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
# Its authors publish it with one layer, and a vocabulary of its own.
LLAMA_3_1_8B_EAGLE_3 = LLAMA_3_1_8B | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
}
# Only the text model is here. Every fourth layer has attention, and the others a gated delta net.
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mtp_num_hidden_layers": 1,
    "max_position_embeddings": 262144,
}


def write_config(shape: dict[str, Any], folder: Path) -> str:
    """There is no end token, so every answer runs to its limit."""
    extras: dict[str, Any] = {"dtype": "bfloat16", "bos_token_id": None, "eos_token_id": None}
    AutoConfig.for_model(**shape, **extras).save_pretrained(folder)
    return str(folder)
