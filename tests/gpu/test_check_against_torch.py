"""The start-up comparison with torch, on the Triton kernels."""

import pytest

from draftwire.errors import StartupError
from draftwire_engine.kernels.triton import attention
from draftwire_engine.kernels.triton.ops import TritonOps
from draftwire_target.checks.kernels import check_kernels, comparison
from tests.gpu.weights import FORMATS, random_weight
from tests.support.checkpoints import FAMILIES, MOE_FAMILIES, random_family, save
from tests.support.engines import load
from tests.support.gpu import ON_GPU, TRITON
from tests.support.kernel_check import check_format

MICRO = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
MICRO |= {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "head_dim": 16}
# Between them, the ops of nearly all. The interpreter takes seconds for each.
CHECKED = [*FAMILIES, *MOE_FAMILIES, "glm-5"] if ON_GPU else ["deepseek", "glm-5", "qwen3.5-moe"]


@pytest.fixture(autouse=True)
def as_strict_as_for_bf16(monkeypatch):
    """The interpreter runs f16, which rounds eight times as finely. It also skips most tiles."""
    if not ON_GPU:
        defaults = "", comparison.ROUNDED / 8
        monkeypatch.setattr(comparison.Comparison.expect_close, "__defaults__", defaults)
        monkeypatch.setattr("draftwire_engine.kernels.triton.tiles.TILE_ROWS", (1,))


def engine_of(folder, family, sizes=None, **options):
    folder = save(random_family(family, **sizes or {}), folder, corpus=None)
    room = {"kv_cache_memory_bytes": 1 << 24, "max_num_batched_tokens": 32}
    return load(folder, **TRITON | room | {"max_model_len": 512 if ON_GPU else 64} | options)


@pytest.mark.parametrize("family", CHECKED)
def test_sound_kernels_pass(tmp_path, family):
    sizes = {"index_head_dim": 96} if family == "glm-5" else None  # It is no power of two.
    assert check_kernels(engine_of(tmp_path, family, sizes)) > 10


def test_every_quantized_format_passes(tmp_path):
    engine = engine_of(tmp_path, "qwen3", MICRO)
    for name in FORMATS if ON_GPU else ["q5_k"]:
        check_format(engine, lambda *shape, name=name: random_weight(name, *shape), 64, 128)


def test_a_window_that_is_one_too_long_stops_the_start(tmp_path, monkeypatch):
    def attend(queries, batch, cache, window, **keywords):
        return attention.attend(queries, batch, cache, window + 1, **keywords)

    monkeypatch.setattr(TritonOps, "attend", staticmethod(attend))
    with pytest.raises(StartupError, match=r"attend\(b?float16\[1, 2, 16\].* triton-\w+ 3\.\d"):
        check_kernels(engine_of(tmp_path, "mistral", MICRO))
