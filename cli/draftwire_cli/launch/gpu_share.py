"""Measures a drafter's share of the GPU that its target is on.

That takes torch and a CUDA context, so it runs in a process that ends before the workers start.
"""

import ctypes
import json
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace

from draftwire.errors import StartupError, describe_status
from draftwire_cli.launch.footprint import import_transformers_without_torch
from draftwire_engine.options import EngineOptions

# This covers the rounding when a share is turned back into bytes.
_SLACK_BYTES = 1 << 20


@dataclass(frozen=True)
class Pair:
    target: str
    draft: str
    target_options: EngineOptions
    draft_options: EngineOptions
    ranks: int = 1
    dp_attention: bool = False


def measure_draft_share(
    pair: Pair, environment: dict[str, str], timeout: float | None
) -> float | None:
    """Returns None if the workers will run on the CPU."""
    if not _has_cuda_driver():
        return None
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps(pair),
            stdout=subprocess.PIPE,
            env=os.environ | environment,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as error:
        raise StartupError(f"its memory was not counted within {timeout:g} s") from error
    if process.returncode:
        status = describe_status(process.returncode)
        raise StartupError(f"the process that counts the models' memory {status}")
    report: float | str | None = json.loads(process.stdout.splitlines()[-1])
    if isinstance(report, str):
        raise StartupError(report)
    return report


def draft_share(pair: Pair, free: int, total: int) -> float:
    from draftwire_draft.blueprint import draft_blueprint
    from draftwire_engine.checkpoint.opening import open_checkpoint
    from draftwire_engine.footprint import Blueprint, draft_bytes
    from draftwire_engine.parallel.ranks import Ranks
    from draftwire_engine.parallel.shards import Shard

    options, draft_options = pair.target_options, replace(pair.draft_options, is_draft=True)
    ranks, checkpoint = Ranks(), open_checkpoint(pair.target, options)
    ranks.group, ranks.dp_attention = Shard(0, pair.ranks), pair.dp_attention
    target = Blueprint.of_model(checkpoint, options).gpu_footprint(options, ranks)
    draft = draft_blueprint(pair.draft, checkpoint, draft_options).gpu_footprint(draft_options)
    budget = min(free, int(total * options.gpu_memory_utilization))
    size = draft_bytes(budget - 2 * _SLACK_BYTES, target, draft, options) + _SLACK_BYTES
    if size >= budget:
        raise StartupError(
            f"not enough memory: {pair.draft} alone needs {size / 1e9:.1f} GB of the "
            f"{budget / 1e9:.1f} GB that it would share with its target. Pass --draft ngram, "
            "or give it another GPU with --draft-device"
        )
    return size / total


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _report(pair: Pair) -> float | str | None:
    import torch

    from draftwire_engine.platform.device import claim_device

    try:
        device = claim_device(pair.draft_options)
        return draft_share(pair, *torch.cuda.mem_get_info()) if device.type == "cuda" else None
    except StartupError as error:
        return str(error)


if __name__ == "__main__":
    import_transformers_without_torch()
    print(json.dumps(_report(pickle.load(sys.stdin.buffer))))
