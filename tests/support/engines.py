"""Drives an engine directly, without any service."""

from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec

import torch

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.options import EngineOptions

CPU = torch.device("cpu")
GREEDY = SamplingOptions()
PLAIN = TokenTree()
_NATIVE = "draftwire_engine.kernels.cpu._native"
# `make test-gpu` may run a checkout whose C kernels are not built.
RUNNABLE = (
    [name for name, _ in import_module(_NATIVE).instruction_sets()] if find_spec(_NATIVE) else []
)
BF16_KERNELS = ("amx", "avx512-bf16")  # They round activations.
F32_KERNELS = next((name for name in RUNNABLE if name not in BF16_KERNELS), "portable")


def load(name, **options):
    return Engine(open_checkpoint(name), EngineOptions(**options))


def segment(engine, owner, start, token_ids, tree=PLAIN, sampling=GREEDY):
    assert engine.pool.reserve(owner, start + len(token_ids), scratch=len(tree or ()))
    return Segment(deepcopy(engine.pool.pages_of(owner)), start, token_ids, tree, sampling)


def run(engine, *segments):
    return engine.logits(build_batch(segments, engine.device))


def step_by_step(engine, token_ids):
    """The logits after each token, from passes of one row each."""
    rows = [run(engine, segment(engine, "steps", i, [t]))[0] for i, t in enumerate(token_ids)]
    engine.pool.release("steps")
    return rows


def random_tree(rng, nodes, vocab_size):
    # Biased towards recent parents, or trees would never be deep.
    parents = tuple(rng.choice([index, rng.randint(0, index)]) for index in range(nodes))
    return TokenTree(tuple(rng.randrange(vocab_size) for _ in parents), parents, (0.5,) * nodes)
