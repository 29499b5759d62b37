"""Chooses a worker's device, and holds the CUDA-only helpers for timing and graphs."""

import hashlib
import logging
import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

from draftwire.errors import DeviceLost, StartupError
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform.nvidia import unusable_gpu

logger = logging.getLogger(__name__)

Outputs = TypeVar("Outputs")

# This holds the activations of 2048 rows of an 8B model, with some to spare.
EAGER_PASS_BYTES = 1 << 30
# This is over twice an H100's L2 cache.
_FLUSH_BYTES = 128 << 20
_FLUSHES = 4


def rank_devices(options: EngineOptions, ranks: int) -> list[str]:
    """Ranks share the CPU, or take a GPU each from the one that the options name."""
    name = options.device
    if name == "auto":
        wants_gpu = options.kernels in ("auto", "triton")
        name = "cuda" if wants_gpu and torch.cuda.is_available() else "cpu"
        if wants_gpu and (problem := unusable_gpu()):
            logger.warning("RUNNING ON THE CPU: %s. --device cpu silences this.", problem)
    if name == "cpu":
        return [name] * ranks

    first, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if not torch.cuda.is_available():
        count = 0  # The count comes from NVML, which also lists GPUs that CUDA cannot start on.
    if first + ranks > count:
        missing = name if ranks == 1 else f"cuda:{first + ranks - 1} for rank {ranks - 1}"
        built = "" if torch.version.cuda else "; this torch is built without CUDA"
        cause = unusable_gpu() or f"torch sees {count} GPUs{built}"
        raise StartupError(f"there is no {missing}: {cause}")
    return [f"cuda:{first + rank}" for rank in range(ranks)]


def claim_device(options: EngineOptions) -> torch.device:
    """Makes a GPU the calling thread's current one, which is where Triton launches."""
    device = torch.device(rank_devices(options, 1)[0])
    if device.type == "cpu":
        return device
    index = device.index
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise StartupError(
            f"{torch.cuda.get_device_name(index)} is older than sm_80; pass --device cpu"
        )
    torch.cuda.set_device(index)
    return device


def processor_names(device: torch.device) -> list[str]:
    """Names the GPU or cores in use, so that a gateway can tell if two workers share any."""
    if device.type == "cuda":
        return [f"gpu-{torch.cuda.get_device_properties(device).uuid}"]
    if sys.platform != "linux":
        return [_opaque(platform.node())]
    # Containers have host names of their own, but share their machine's boot id.
    machine = _opaque(Path("/proc/sys/kernel/random/boot_id").read_text())
    return [f"{machine}-cpu{core}" for core in sorted(os.sched_getaffinity(0))]


def _opaque(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def synchronize(device: torch.device) -> None:
    """Waits for the device. After a fault in a kernel, this fails for the rest of the process."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise DeviceLost(str(error)) from error


def cold_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Times `work` on a GPU with nothing in L2, which is how a pass finds its weights."""
    flush = torch.empty(_FLUSH_BYTES // 4, device=device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # These also keep the GPU busy while Python queues the work, so that the launch is not timed.
    for _ in range(_FLUSHES):
        flush.sum()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


class CudaCapture:
    """Turns a function of static tensors into one that replays its kernels.

    The graphs share memory, so one's outputs are valid only until another is replayed.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        graph = torch.cuda.CUDAGraph()
        # This is held during capture, so that graphs never take a long prefill's memory.
        _headroom = torch.empty(EAGER_PASS_BYTES, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            step()  # Compiles and loads the kernels, which a capture must not do.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # During a capture the allocator cannot give memory back.
            try:
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    outputs = step()
                finally:
                    graph.capture_end()
            except Exception:
                # When ending a capture fails, torch 2.11 leaves its allocator recording.
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
                self._pool = torch.cuda.graph_pool_handle()
                raise

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay


def graph_capture(device: torch.device) -> CudaCapture | None:
    return CudaCapture() if device.type == "cuda" else None
