"""Checks, on the worker's own device and weights, that the model is batch-invariant and finite."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import NamedTuple

import torch

from draftwire.errors import StartupError
from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.engine import Engine
from draftwire_engine.lora.adapter import random_adapter
from draftwire_engine.numerics import fixed_prompt
from draftwire_engine.platform.device import synchronize
from draftwire_target.verify.overflow import find_fault
from draftwire_target.verify.step import Step, Verifier

logger = logging.getLogger(__name__)

# The prompt is longer than a page of KV on a CPU, and than a block of attention on a GPU.
_PROMPT_TOKENS = {"cpu": 34, "cuda": 72}
_TREE_ROWS, _MAX_TREES, _MAX_TREE_ROWS = 4, 64, 32
_LORA_RANK = 4
_GREEDY = SamplingOptions()


@dataclass
class InvarianceResult:
    passes: int = 0
    graphs: int = 0
    failures: list[str] = field(default_factory=list)  # These passes' logits differed.
    fault: str | None = None  # It says why the prompt would fail as a request.


class _Pass(NamedTuple):
    name: str
    segments: list[Segment]
    output: int = 0  # This output of each segment follows the whole prompt.


def prove_invariance(engine: Engine, verifier: Verifier, max_rows: int) -> InvarianceResult:
    """Computes the logits after one prompt by prefill, plain steps and trees, in every tile and
    graph. The copies of the sequence share their pages, since they write the same KV.

    With LoRA slots, it does all that again through a random adapter. On kernels that do not claim
    to be exact, it only prefills the prompt.
    """
    room = engine.pool.most_borrowed - _MAX_TREE_ROWS + 2
    length = min(_PROMPT_TOKENS[engine.device.type], room, max(engine.max_model_len, 2))
    prompt = fixed_prompt(engine.config.vocab_size, length)
    graphs = [(step, shape.rows) for step, shape in verifier.graphs.shapes() if shape.captured]
    sizes = [(Step.PLAIN, rows) for rows in engine.ops.tile_rows if rows <= max_rows]
    sizes += [(Step.VERIFY, _TREE_ROWS), *graphs]
    sizes = list(dict.fromkeys(sizes)) if engine.ops.exact else []
    invariance = InvarianceResult(graphs=len(graphs))
    with ExitStack() as stack:
        tokens = length - 2 + _MAX_TREE_ROWS
        tables = [stack.enter_context(pool.borrowed(tokens)) for pool in engine.pool.by_rank]
        passes = list(_passes(prompt, tables[0], sizes))
        invariance.fault = _compare(engine, verifier, passes, tables, invariance)
        if engine.lora and sizes:
            slots = stack.enter_context(_random_adapter_in_two_slots(engine))
            _compare(engine, verifier, [_adapted(x, slots) for x in passes], tables, invariance)
    return invariance


def _compare(
    engine: Engine,
    verifier: Verifier,
    passes: list[_Pass],
    tables: list[list[int]],
    invariance: InvarianceResult,
) -> str | None:
    """Notes the passes whose logits differ from the first's. Returns any fault of the prompt."""
    expected = fault = None
    for name, segments, output in passes:
        segments = _on_every_rank(segments, tables, invariance.passes)
        outputs = verifier.verify(segments)
        fault = fault or find_fault(engine, segments[0], outputs[0])
        logits = [x.logits[output] for x, s in zip(outputs, segments, strict=True) if s.writes_kv]
        bits = torch.stack(logits).float().view(torch.int32)
        expected = bits[0] if expected is None else expected
        invariance.passes += 1
        if not bool((bits == expected).all()):
            invariance.failures.append(name)
    return fault


@contextmanager
def _random_adapter_in_two_slots(engine: Engine) -> Iterator[list[int]]:
    """New graphs are checked while requests run, so the slots get their adapters back."""
    assert engine.lora
    before, slots = engine.adapters, sorted({0, len(engine.adapters) - 1})
    adapter = random_adapter(engine.lora.shapes, min(_LORA_RANK, engine.options.max_lora_rank))
    try:
        for slot in slots:
            engine.set_adapter(slot, adapter)
        yield slots
    finally:
        for slot in slots:
            engine.set_adapter(slot, before[slot])


def _adapted(base: _Pass, slots: list[int]) -> _Pass:
    """The segments alternate between the slots, and one is replaced by a row of the base model."""
    segments = [replace(x, lora_slot=slot) for x, slot in zip(base.segments, cycle(slots))]
    if len(segments) > 1:
        segments[1] = Segment(segments[1].pages, 0, [0], TokenTree(), _GREEDY, writes_kv=False)
    return _Pass(f"{base.name} with an adapter", segments, base.output)


class GraphGuard:
    """Graphs that are captured after the start serve only once they have passed the same check."""

    def __init__(self, engine: Engine, verifier: Verifier) -> None:
        self._engine, self._verifier = engine, verifier
        self._checked = self._captures()

    def check_new_graphs(self) -> None:
        engine, verifier = self._engine, self._verifier
        is_wanted = engine.capture and engine.ops.exact and engine.options.exact
        if not is_wanted or self._captures() == self._checked:
            return
        verifier.enable_graphs(True)
        is_sound = False
        try:
            failures = prove_invariance(engine, verifier, max_rows=0).failures
            self._checked, is_sound = self._captures(), not failures
            if failures:
                logger.error("running without graphs: a row's bits differ in %s", failures[0])
        except StartupError:
            logger.debug("no KV is free to check the new graphs, so they wait")
        except Exception:
            synchronize(engine.device)
            logger.exception("running without graphs: the new ones could not be checked")
            self._checked = self._captures()
        finally:
            verifier.enable_graphs(is_sound)

    def _captures(self) -> object:
        return self._verifier.aux_layers, self._verifier.graphs.captured


def _passes(prompt: list[int], pages: list[int], sizes: list[tuple[Step, int]]) -> Iterator[_Pass]:
    def ending(start: int, end: int, tree: TokenTree) -> Segment:
        return Segment(pages, start, prompt[start:end], tree, _GREEDY)

    last = len(prompt) - 1
    # The prefill has more rows than any graph takes, since only eager passes use its kernel.
    copies = max((rows for _, rows in sizes), default=0) // len(prompt) + 1
    yield _Pass("a prefill", [ending(0, last + 1, TokenTree())] * copies)
    for step, rows in sizes:
        if step is Step.PLAIN:
            yield _Pass(f"{rows} plain rows", [ending(last, last + 1, TokenTree())] * rows)
        else:
            count = min(max(rows // _TREE_ROWS, 1), _MAX_TREES)
            # The last token is the second child where there is room, so its KV is out of place.
            place = min(rows - 1, 2)
            trees = (_fan(prompt[last], place, (rows + i) // count - 1) for i in range(count))
            yield _Pass(f"trees of {rows} rows", [ending(last - 1, last, t) for t in trees], place)


def _on_every_rank(segments: list[Segment], tables: list[list[int]], turn: int) -> list[Segment]:
    """Under data-parallel attention the ranks take turns to run all the segments, while each of
    the others runs one."""
    return [
        replace(each, rank=rank, pages=pages)
        for rank, pages in enumerate(tables)
        for each in (segments if rank == turn % len(tables) else segments[:1])
    ]


def _fan(token: int, place: int, nodes: int) -> TokenTree:
    token_ids = tuple(token if node == place else int(not token) for node in range(1, nodes + 1))
    return TokenTree(token_ids, (0,) * nodes, (1.0,) * nodes)
