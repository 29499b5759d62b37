"""Loads an engine whose ops the start-up check compares with torch, on any backend."""

import pytest
import torch

from draftwire_engine import engine as engines
from draftwire_engine.config import Activation
from draftwire_engine.kernels import select_ops
from draftwire_engine.kernels.interface import Experts
from draftwire_engine.kernels.recording import RecordingOps
from draftwire_target.checks.kernels import CHECKS
from draftwire_target.checks.kernels.comparison import Comparison


def record_every_backend(monkeypatch: pytest.MonkeyPatch, sabotage=lambda backend: None):
    """Only Triton's ops are recorded as a rule. The C kernels are far quicker to run here."""

    def select(*arguments):
        ops = select_ops(*arguments)
        ops = ops if isinstance(ops, RecordingOps) else RecordingOps(ops)
        sabotage(ops.backend)
        return ops

    monkeypatch.setattr(engines, "select_ops", select)


def check_format(engine, weight_of, outputs, inputs):
    """The checks that read a matrix, on weights from `weight_of(outputs, inputs)`."""
    ops, device = engine.ops, engine.device
    x = torch.empty(1, inputs, dtype=torch.float32, device=device)
    ids = torch.empty(1, 2, dtype=torch.int64, device=device)
    table = ops.sample_of(ops.pack([weight_of(outputs, inputs)]))
    fused = ops.sample_of(ops.pack([weight_of(outputs // 2, inputs) for _ in range(2)]))
    gate_up, down = (
        ops.sample_of(ops.pack_experts(3, lambda _, shape=shape: [weight_of(*shape)]))
        for shape in ((2 * inputs, inputs), (inputs, inputs))
    )
    calls = {
        "embed": (table, ids[0]),
        "gated_linear": (x, fused, Activation.SILU),
        "run_experts": (x, ids, x, Experts(gate_up, down, Activation.SILU)),
    }
    for op, arguments in calls.items():
        CHECKS[op](Comparison(engine, op), *arguments)
