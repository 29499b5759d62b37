"""The shapes of published models, for running on dummy weights with no files and no network."""

from pathlib import Path
from typing import Any

from transformers import LlamaConfig


def _llama_3(
    hidden: int, inner: int, layers: int, rope_factor: float, tied: bool
) -> dict[str, Any]:
    return {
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


def write_config(shape: dict[str, Any], folder: Path) -> str:
    """There is no end token, so every answer runs to its limit."""
    extras: dict[str, Any] = {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    LlamaConfig(**shape, **extras, bos_token_id=None, eos_token_id=None).save_pretrained(folder)
    return str(folder)
