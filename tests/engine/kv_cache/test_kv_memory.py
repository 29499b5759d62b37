"""What 32K tokens take, at the cache shapes of published models."""

import pytest
from transformers import AutoConfig

from benchmarks.kv_memory import measure
from draftwire_engine.checkpoint.opening import open_checkpoint
from tests.support.checkpoints import FULL, SLIDING

GEMMA_4_26B = {
    "num_hidden_layers": 30,
    "layer_types": ([SLIDING] * 5 + [FULL]) * 5,
    "sliding_window": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
}
QWEN_3_5_2B = {
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}


@pytest.mark.parametrize(
    ("kind", "shape", "full_layers_values", "share"),
    [
        ("gemma4_text", GEMMA_4_26B, 5 * 2 * 512, 1 / 5),
        ("gpt_oss", {"num_hidden_layers": 24}, 12 * 8 * 64, 0.54),
        ("qwen3_5_text", QWEN_3_5_2B, 6 * 2 * 256, 1 / 40),
    ],
)
def test_a_long_sequence_takes_little_more_than_its_full_layers(
    tmp_path, kind, shape, full_layers_values, share
):
    AutoConfig.for_model(kind, **shape).save_pretrained(tmp_path)
    memory = measure(open_checkpoint(str(tmp_path)), 32768, pass_rows=2048)
    in_full_layers = 32768 * full_layers_values * 2 * 2  # Keys and values, of two bytes each.
    assert in_full_layers < memory.held < memory.smallest_cache <= share * memory.every_page
