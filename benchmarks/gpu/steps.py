"""Times the target's prefill, and its steps at short and long contexts, outside any service."""

import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch

from benchmarks.gpu import baselines
from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.kernels import select_ops
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_target.verify.step import Verifier

TREE_ROWS = 32
_FLOOR_GOALS = {1: 1.2, TREE_ROWS: 1.35}
_PREFILL_GOAL = 1.25
_TURNS = 9


@dataclass(frozen=True)
class Pass:
    kind: str
    tokens: int
    ours_ms: float
    baseline: str
    baseline_ms: float
    over_baseline: float
    goal: float
    torch_ms: float  # It counts only torch's matmuls and attention.
    no_exact_ms: float
    over_no_exact: float  # The goal is 1.10.


class _Target:
    """One sequence of random tokens, on the graphs and kernels that would serve it."""

    def __init__(self, folder: str, options: EngineOptions, stack: ExitStack) -> None:
        self.engine = engine = Engine(open_checkpoint(folder), options)
        self._verifier, rng = Verifier(engine), random.Random(0)
        self._pages = stack.enter_context(engine.pool.borrowed(engine.max_model_len))
        self._tokens = rng.choices(range(engine.config.vocab_size), k=engine.max_model_len)

    def prefill(self, tokens: int) -> None:
        chunk = self.engine.ops.default_pass_rows
        for start in range(0, tokens, chunk):
            end = min(start + chunk, tokens)
            self._run(start, end, TokenTree() if end == tokens else None)

    def step(self, tokens: int, rows: int) -> None:
        """Runs one verify step over a binary tree."""
        parents = tuple(node // 2 for node in range(rows - 1))
        nodes = tuple(self._tokens[tokens : tokens + rows - 1])
        self._run(tokens - 1, tokens, TokenTree(nodes, parents, (0.5,) * len(nodes)))

    def _run(self, start: int, end: int, tree: TokenTree | None) -> None:
        segment = Segment(self._pages, start, self._tokens[start:end], tree, SamplingOptions())
        self._verifier.verify([segment])


def measure(
    folder: str, device: torch.device, contexts: Sequence[int], prefill: int
) -> Iterator[Pass]:
    with ExitStack() as stack:
        options = _options(folder, device, max(*contexts, prefill) + TREE_ROWS)
        targets = [_Target(folder, replace(options, exact=each), stack) for each in (True, False)]
        yield from _measure(targets, contexts, prefill)


def _measure(targets: Sequence[_Target], contexts: Sequence[int], prefill: int) -> Iterator[Pass]:
    engine, device = targets[0].engine, targets[0].engine.device
    torch_ms = partial(baselines.torch_pass_ms, engine.config, device)

    ours, inexact = _in_turns([partial(each.prefill, prefill) for each in targets], device)
    theirs = torch_ms(prefill, prefill, outputs=1)
    against = "torch", theirs, ours / theirs, _PREFILL_GOAL
    yield Pass("prefill", prefill, ours, *against, theirs, inexact, ours / inexact)

    for tokens in contexts:
        for each in targets:
            each.prefill(tokens)
        kv_bytes = engine.kv_sizes.context_bytes(tokens)
        floor = baselines.read_ms(engine.pass_bytes + kv_bytes, device)
        for rows, goal in _FLOOR_GOALS.items():
            ours, inexact = _in_turns([partial(x.step, tokens, rows) for x in targets], device)
            against = "memory floor", floor, ours / floor, goal
            kind, theirs = f"tree of {rows}" if rows > 1 else "plain", torch_ms(rows, tokens, rows)
            yield Pass(kind, tokens, ours, *against, theirs, inexact, ours / inexact)


def _options(folder: str, device: torch.device, length: int) -> EngineOptions:
    options = EngineOptions(
        device=str(device),
        load_format="dummy",
        max_model_len=length,
        max_cudagraph_capture_size=TREE_ROWS,
    )
    config = read_family(open_checkpoint(folder)).config
    ops = select_ops(options, device, config.dtype)
    page_bytes = sum(layout.page_bytes(ops) for layout in config.page_layouts)
    # The cache's size is fixed, or the first target would take all the free memory.
    return replace(options, kv_cache_memory_bytes=page_bytes * (length // PAGE_TOKENS + 8))


def _in_turns(contenders: Sequence[Callable[[], None]], device: torch.device) -> list[float]:
    """Returns each contender's median in milliseconds. The first turn compiles and tunes."""
    turns = [[baselines.seconds(each, device) for each in contenders] for _ in range(1 + _TURNS)]
    return [1e3 * statistics.median(each) for each in zip(*turns[1:], strict=True)]
