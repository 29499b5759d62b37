"""Inputs that every kernel backend is tested on."""

import random
from dataclasses import replace

import torch

from draftwire.sampling import SamplingOptions
from draftwire_engine.batch import Draws, Segment
from draftwire_engine.batch_buffer import build_batch
from tests.support.engines import CPU, GREEDY, PLAIN, random_tree

# Held tokens, new tokens and draft nodes: trees across page and block boundaries, and a chunk.
RAGGED = [(0, 1, 0), (31, 1, 5), (27, 6, 62), (0, 70, None), (95, 2, 9), (64, 1, 0)]


def ragged_segments(rng, shapes=RAGGED, *, pages=40, vocab_size=10):
    free = rng.sample(range(pages), pages)
    segments = []
    for start, committed, nodes in shapes:
        tree = None if nodes is None else random_tree(rng, nodes, vocab_size)
        own = [free.pop() for _ in range((start + committed + (nodes or 0) + 31) // 32)]
        segments.append(
            Segment(own, start, rng.choices(range(vocab_size), k=committed), tree, GREEDY)
        )
    return segments


def sampling_of(options, device=CPU):
    segments = [Segment([0] * 9, i, [1], PLAIN, each) for i, each in enumerate(options)]
    return build_batch(segments, device).sampling


def sampling_cases(rows, vocab_size, *, rounded):
    rng = random.Random(0)
    options = [
        SamplingOptions(
            rng.choice([0, 1e-3, 0.7, 1, 5]),
            rng.choice([0, 0, 1, 3, 50, vocab_size, 2**32 - 1]),
            rng.choice([1, 1, 1e-9, 0.5, 0.95]),
            rng.getrandbits(64),
            rng.choice([0, 0, 0.05, 1]),
        )
        for _ in range(rows)
    ]
    torch.manual_seed(0)
    logits = torch.randn(rows, vocab_size) * 3 - 5
    return logits.round() if rounded else logits, options


def rejection_cases(rows, vocab_size, device=CPU):
    """Drafts that are near the target but not it, with one to four children each."""
    logits, options = sampling_cases(rows, vocab_size, rounded=False)
    options = [replace(each, temperature=max(each.temperature, 0.3)) for each in options]
    draft, token_ids = (logits + torch.randn_like(logits)).topk(32)
    draft[::2, 5:] = -torch.inf
    draws = token_ids, draft, torch.randint(1, 5, (rows,)), torch.rand(rows, 32)
    return logits.to(device), sampling_of(options, device), Draws(*(d.to(device) for d in draws))
