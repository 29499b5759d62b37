"""What the GPU benchmark compares with: the time to read the weights, torch and transformers."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.load import Workload
from draftwire_engine.checkpoint.dummy_weights import DummyWeights
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.config import ModelConfig
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.layers.loader import WeightCounter
from draftwire_engine.models import read_family
from draftwire_engine.platform.device import cold_seconds, synchronize

_DECODED_TOKENS = 32
_KERNEL_TURNS = 5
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
    checkpoint = open_checkpoint(folder)
    family, weights = read_family(checkpoint), DummyWeights(_CPU, checkpoint.quantization)
    family.build(counter := WeightCounter(weights, ReferenceOps(), dtype=family.config.dtype))
    return counter.sizes.pass_bytes(family.config.tied_embeddings)


def matrix_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """(Outputs, inputs) of a dense model's first layer, and of its output layer."""
    hidden, layer = config.hidden_size, config.layers[0]
    queries, inner = config.query_heads * layer.kv.head_dim, layer.intermediate_size
    return {
        "qkv": (queries + 2 * layer.kv.heads * layer.kv.head_dim, hidden),
        "o": (hidden, queries),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
        "lm_head": (config.vocab_size, hidden),
    }


def torch_pass_ms(
    config: ModelConfig, device: torch.device, rows: int, tokens: int, outputs: int
) -> float:
    """The sum of torch's kernels for a pass's matmuls and attention, with no time between them."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=activation_type(config, device), device=device)

    def ms(work: Callable[[], object]) -> float:
        times = [kernel_seconds(work, device) for _ in range(1 + _KERNEL_TURNS)]
        return 1e3 * statistics.median(times[1:])

    def matmul_ms(count: int, shape: tuple[int, int]) -> float:
        return ms(partial(functional.linear, random(count, shape[1]), random(*shape)))

    *in_layer, lm_head = matrix_shapes(config).values()
    heads, dim = config.layers[0].kv
    queries = random(1, config.query_heads, rows, dim)
    keys, values = random(2, 1, heads, tokens, dim)
    # A tree's mask would rule out torch's fastest kernels, so its rows see every token.
    attend = partial(functional.scaled_dot_product_attention, queries, keys, values)
    layer = ms(partial(attend, is_causal=rows == tokens, enable_gqa=True))
    layer += sum(matmul_ms(rows, shape) for shape in in_layer)
    return len(config.layers) * layer + matmul_ms(outputs, lm_head)


def activation_type(config: ModelConfig, device: torch.device) -> torch.dtype:
    return config.dtype if device.type == "cuda" else torch.float32


def kernel_seconds(work: Callable[[], object], device: torch.device) -> float:
    return cold_seconds(work, device) if device.type == "cuda" else seconds(work, device)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    started = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - started


def _decoding_speed(model: Any, workload: Workload, requests: int) -> float:
    prompts = torch.tensor(workload.prompts(requests), device=model.device)
    mask = torch.ones_like(prompts)

    def time_for(tokens: int) -> float:
        def generate() -> None:
            model.generate(prompts, attention_mask=mask, max_new_tokens=tokens, do_sample=False)

        return _best_seconds(generate, model.device, repeats=2)

    return requests * _DECODED_TOKENS / (time_for(1 + _DECODED_TOKENS) - time_for(1))


def _best_seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    return min(seconds(work, device) for _ in range(repeats))
