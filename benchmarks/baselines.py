"""What the GPU benchmark compares with: the time to read the weights, and transformers."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.load import Workload
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.device import synchronize
from draftwire_engine.dummy_weights import DummyWeights
from draftwire_engine.kernels.reference import ReferenceOps
from draftwire_engine.loader import WeightCounter
from draftwire_engine.models import read_family

_DECODED_TOKENS = 32
_CPU = torch.device("cpu")


def measure(
    folder: str, device: torch.device, workload: Workload, loads: Sequence[int]
) -> tuple[float, dict[int, float]]:
    """Milliseconds to read what a step reads, and transformers' tokens a second at each load."""
    with device:
        model: Any = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
    speeds = {requests: _decoding_speed(model, workload, requests) for requests in loads}

    read = [weight for weight in model.parameters() if weight.ndim == 2]
    if not model.config.tie_word_embeddings:  # A step reads only a row of the embedding.
        read = [weight for weight in read if weight is not model.get_input_embeddings().weight]
    return read_ms(sum(weight.nbytes for weight in read), device), speeds


def read_ms(size: int, device: torch.device) -> float:
    words = torch.ones(size // 4, device=device)
    return _best_seconds(words.sum, device, repeats=10) * 1e3


def pass_bytes(folder: str) -> int:
    """What a pass of one token reads: packed weights, and only the experts that it is routed to."""
    checkpoint = Checkpoint(folder)
    family, weights = read_family(checkpoint), DummyWeights(_CPU, checkpoint.quantization)
    family.build(counter := WeightCounter(weights, ReferenceOps(), dtype=family.config.dtype))
    return counter.sizes.pass_bytes(family.config.tied_embeddings)


def _decoding_speed(model: Any, workload: Workload, requests: int) -> float:
    prompts = torch.tensor(workload.prompts(requests), device=model.device)
    mask = torch.ones_like(prompts)

    def seconds(tokens: int) -> float:
        def generate() -> None:
            model.generate(prompts, attention_mask=mask, max_new_tokens=tokens, do_sample=False)

        return _best_seconds(generate, model.device, repeats=2)

    return requests * _DECODED_TOKENS / (seconds(1 + _DECODED_TOKENS) - seconds(1))


def _best_seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        synchronize(device)
        started = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)
