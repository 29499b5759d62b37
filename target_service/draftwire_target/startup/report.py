"""Loads a target and measures it, for `draftwire doctor`."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import psutil
import torch

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.engine import Engine
from draftwire_engine.kernels.cpu.arena import Arena
from draftwire_engine.platform.cpu_info import cpu_name, cpu_quota
from draftwire_engine.platform.device import synchronize
from draftwire_target.checks.invariance import InvarianceResult
from draftwire_target.startup.loading import TargetOptions, load_target

_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)
_TREE_ROWS, _CONTEXT, _TURNS = 32, 256, 5
# This is larger than any CPU or GPU cache, and within the memory that a worker leaves free.
_MAX_READ_BYTES = 1 << 30


@dataclass(frozen=True)
class Report:
    device: str
    kernels: str
    tuning: str
    numerics_id: str
    invariance: InvarianceResult | None
    checked_ops: int
    weight_bytes: int
    read_seconds: float  # Reading that many bytes from memory takes this long.
    pass_seconds: dict[int, float]  # The keys are numbers of rows.


def measure_target(options: TargetOptions) -> Report:
    worker, info, _, invariance, checked_ops = load_target(options)
    engine = worker.engine
    room = min(engine.max_model_len, engine.pool.most_borrowed)
    context = max(min(_CONTEXT, room - _TREE_ROWS), 0)
    size = min(engine.pass_bytes, _MAX_READ_BYTES)
    with engine.pool.borrowed(context + _TREE_ROWS) as pages:
        passes = {
            rows: partial(worker.verifier.verify, _chains(pages, context, rows))
            for rows in _ROWS
            if rows <= worker.max_pass_rows
        }
        # The sizes take turns, so that a change in the machine's speed affects all alike.
        works: list[Callable[[], object]] = [memory_reader(engine, size), *passes.values()]
        turns = [[_seconds(each) for each in works] for _ in range(_TURNS)]
    read_seconds, *pass_seconds = map(statistics.median, zip(*turns, strict=True))
    return Report(
        _describe_device(engine),
        engine.ops.name,
        engine.ops.describe_tuning(),
        info.numerics_id,
        invariance,
        checked_ops,
        engine.pass_bytes,
        read_seconds * engine.pass_bytes / size,
        dict(zip(passes, pass_seconds, strict=True)),
    )


def _chains(pages: list[int], context: int, rows: int) -> list[Segment]:
    nodes = min(rows, _TREE_ROWS) - 1
    tree = TokenTree.chain([1] * nodes, [1.0] * nodes)
    return [Segment(pages, context, [0], tree, SamplingOptions())] * (rows // (nodes + 1))


def memory_reader(engine: Engine, size: int) -> Callable[[], None]:
    """On a CPU it uses huge pages and the kernels' number of threads, as a pass does."""
    if engine.device.type == "cpu":
        words = Arena().take(size).view(torch.float32).fill_(1)
    else:
        words = torch.ones(size // 4, device=engine.device)

    def read() -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(engine.ops.threads)
        words.sum()
        synchronize(engine.device)
        torch.set_num_threads(threads)

    return read


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _describe_device(engine: Engine) -> str:
    if engine.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(engine.device)
        return f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB"
    quota = f", with a quota of {cpu_quota():g}" if cpu_quota() < math.inf else ""
    return f"{cpu_name()}, {engine.ops.threads} threads on {psutil.cpu_count()} CPUs{quota}"
