"""The numerics id: a hash of what a model computes, and of what a short prompt cannot show.

No option that leaves the bits alone may reach it, so the probe fits the least KV cache and the
shortest context that an engine can have.
"""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.config import ModelConfig
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, PageTable

# Every start and every change of weights waits for the probe, and on a CPU each row costs time.
_PROMPT_TOKENS = 8
# This is enough for each split of a GPU's attention to fold two blocks.
_CONTEXT_PAGES = 128
_SAMPLING = SamplingOptions(temperature=1, top_k=50, top_p=0.9)


def fixed_prompt(vocab_size: int, length: int) -> list[int]:
    return random.Random(0).choices(range(vocab_size), k=length)


def probe_batches(pages: Sequence[int], vocab_size: int, device: torch.device) -> list[Batch]:
    """Makes a prompt for one page of zeros, and then a row whose long context repeats that page."""
    token_ids = fixed_prompt(vocab_size, _PROMPT_TOKENS)
    prompt = Segment(pages, 0, token_ids, TokenTree(), _SAMPLING)
    table = [*pages] * _CONTEXT_PAGES
    if isinstance(pages, PageTable):
        table = PageTable(table, pages.windowed * _CONTEXT_PAGES)
    start = len(table) * PAGE_TOKENS - 1
    row = Segment(table, start, token_ids[-1:], TokenTree(), _SAMPLING, writes_kv=False)
    late = build_batch([row], device)
    # The rotary table ends with the engine's context, which may be shorter.
    return [build_batch([prompt], device), replace(late, positions=late.positions % PAGE_TOKENS)]


def slot_batch(pages: Sequence[int], vocab_size: int, device: torch.device, slot: int) -> Batch:
    """Makes a prompt for an adapter. It is short, since a trainer loads one at every step."""
    token_ids = fixed_prompt(vocab_size, 2)
    return build_batch(
        [Segment(pages, 0, token_ids, TokenTree(), _SAMPLING, lora_slot=slot)], device
    )


def identify(setup: Sequence[object], config: ModelConfig, results: Sequence[Tensor]) -> str:
    """`results` stand for the kernels' code and for most of the config. The dtype may round only
    weights that the probe does not read, and windows and rope scaling may act only later."""
    layers = [(layer.window, _rope_settings(layer.rope)) for layer in config.layers]
    described = json.dumps([setup, str(config.dtype), layers], sort_keys=True)
    digest = hashlib.sha256(described.encode())
    for each in results:
        digest.update(each.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _rope_settings(rope: dict[str, Any]) -> dict[str, Any]:
    """Normalizes the settings' spelling. `type` is the old name of `rope_type`."""
    return {
        name: float(value) if isinstance(value, int) else value
        for name, value in rope.items()
        if value is not None and name != "type"
    }
