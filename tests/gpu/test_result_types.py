"""What the models assume of each backend's results: where they are f32, and what is not rounded."""

from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close

from benchmarks.support.shapes import QWEN3_5_27B, write_config
from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_draft.heads.loading import load_head
from draftwire_draft.heads.mtp import Mtp
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.config import Activation
from draftwire_engine.kernels import select_ops
from draftwire_engine.kernels.interface import Experts, Routing
from draftwire_engine.options import EngineOptions
from tests.gpu.weights import random_weight
from tests.support.gpu import DEVICE, TRITON

BACKENDS = {
    "reference": EngineOptions(kernels="reference"),
    "c": EngineOptions(kernels="portable"),
    "triton": EngineOptions(kernels="triton"),
    "triton, no-exact": EngineOptions(kernels="triton", exact=False),
}
WIDTH = 64


@pytest.fixture(params=BACKENDS)
def ops(request, dtype):
    if request.param == "c" and not find_spec("draftwire_engine.kernels.cpu._native"):
        pytest.skip("the C kernels are not built")
    options = BACKENDS[request.param]
    return select_ops(
        options, DEVICE if options.kernels == "triton" else torch.device("cpu"), dtype
    )


@pytest.mark.parametrize("form", ["dense", "int8"])
def test_each_op_returns_its_type(ops, dtype, form):
    narrow = dtype if ops.name.startswith("triton") else torch.float32
    square, wide = (random_weight(form, count, WIDTH, dtype) for count in (WIDTH, 2 * WIDTH))
    matrix, residual = ops.pack([square]), torch.randn(2, WIDTH, device=ops.device)
    squares, wides = (ops.pack_experts(2, lambda _, w=w: [w]) for w in (square, wide))
    x = ops.add_norm(residual, None, torch.ones_like(residual[0]), 1e-6)
    logits = ops.linear(x, matrix)
    ids, weights = ops.route(logits[:, :2].contiguous(), Routing(1, logits.new_ones(2)))
    in_f32 = {
        "embed": ops.embed(matrix, torch.tensor([1], device=ops.device)),
        "linear": logits,
        "route": weights,
        "run_experts": ops.run_experts(x, ids, weights, Experts(wides, squares, Activation.SILU)),
        "log_normalizers": ops.log_normalizers(logits),
        "copy": ops.copy(residual),
    }
    narrowed = {
        "add_norm": x,
        "narrow_linear": ops.narrow_linear(x, matrix),
        "head_linear": ops.head_linear(x.repeat(1, 2), squares),
        "gated_linear": ops.gated_linear(x, ops.pack([wide]), Activation.SILU),
        "gated": ops.gated(logits, Activation.SILU),
    }
    types = {name: each.dtype for name, each in (in_f32 | narrowed).items()}
    assert types == dict.fromkeys(in_f32, torch.float32) | dict.fromkeys(narrowed, narrow)


@pytest.mark.parametrize("experts", [1, 40])
def test_an_f32_router_is_not_rounded(ops, dtype, experts):
    """Rounding its weights to 16 bits would cause errors of 1e-3 or more."""
    weight, x = torch.randn(experts, WIDTH), torch.randn(3, WIDTH).to(dtype).float()
    packed = ops.pack([weight])
    assert_close(ops.linear(x.to(ops.device), packed).cpu(), x @ weight.T, atol=2e-4, rtol=0)
    first = ops.embed(packed, torch.tensor([0], device=ops.device))
    assert_close(first.cpu(), weight[:1], atol=1e-7, rtol=2e-5)


@pytest.mark.usefixtures("two_splits")
def test_an_mtp_layer_keeps_its_residual_without_exact_text(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": WIDTH, "intermediate_size": 32, "head_dim": 32}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    target = open_checkpoint(write_config(QWEN3_5_27B | sizes, tmp_path))
    states = torch.linspace(-1, 1, WIDTH, device=DEVICE)[None]

    def logits(exact):
        options = EngineOptions(
            **TRITON | {"dtype": "float16"}, exact=exact, load_format="dummy", max_model_len=32
        )
        _, runtime = load_head(target, Mtp, target, options)
        roots = build_batch([Segment([0], 0, [3], TokenTree(), SamplingOptions())], DEVICE)
        guess, _ = runtime.model.begin(roots, states, runtime.cache)
        return guess.logits

    expected = logits(exact=True)
    assert (logits(exact=False) - expected).abs().max() < 0.005 * expected.abs().max()
