"""Samples trees for rejection sampling.

Rejection sampling is unbiased only if a node's token has no effect on whether it is verified. So
the budget alone sets the shape: a chain of first samples, with later ones as leaves.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Self

import torch

from draftwire.tree import MAX_DRAW_TOKENS, Draw, TokenTree
from draftwire_draft.trees.best_first import MAX_PASSES
from draftwire_draft.trees.interface import Roots
from draftwire_engine.batch import Sampling

# A node's first, second, ... draw is accepted about this often. It sets only the tree's shape.
_PROB_BY_RANK = (0.65, 0.12, 0.05, 0.03, 0.02, 0.015, 0.01, 0.005)
# It is odd, so that each multiple gives another key for the noise.
_KEY_STEP = 0x2545F4914F6CDD1D
# The Triton kernels turn a banned token's -inf into -1e30.
_LOWEST_SCORE = -1e29


@dataclass(frozen=True)
class SampledTrees:
    places: tuple[tuple[int, int], ...]  # Each is a node's level and rank, likeliest first.
    vocab_size: int

    @classmethod
    def of(cls, nodes: int, vocab_size: int, depth: int) -> Self:
        return cls(_places(min(depth, MAX_PASSES))[:nodes], vocab_size)

    @property
    def cache_entries(self) -> int:
        return max((level for level, _ in self.places), default=0)

    def grow(self, roots: Roots) -> list[TokenTree]:
        passes = roots.start_passes()
        sampling, ops = passes.roots.sampling, passes.ops
        greedy = Sampling.greedy(len(roots.segments), ops.device)
        # This noise is independent of the target's, and new in each round.
        seeds = sampling.seeds + sampling.positions * _KEY_STEP
        levels = []
        for level in range(self.cache_entries + 1):
            # Tokens that the target lacks are masked, since each width would compile anew.
            logits = passes.logits().contiguous()
            logits[:, self.vocab_size :] = -torch.inf
            count = min(MAX_DRAW_TOKENS, logits.shape[1])
            top, logits = (each.contiguous() for each in ops.top_tokens(logits, greedy, count))
            # Ranking by Gumbel-perturbed score is sampling without replacement.
            noisy = replace(passes.batch.sampling, seeds=seeds)
            order, scores = ops.top_tokens(logits, noisy, count)
            token_ids = top.gather(1, order)
            scaled = (logits.gather(1, order) - logits[:, :1]) / sampling.temperatures[:, None]
            scaled = scaled.masked_fill(scores < _LOWEST_SCORE, -torch.inf)
            levels.append(torch.stack([token_ids.double(), scaled], dim=1))
            if level < self.cache_entries:
                depths = torch.full_like(token_ids[:, :1], level + 1)
                above = torch.full_like(depths, 2 ** (level + 1) - 1)
                outputs = torch.arange(len(top), device=top.device)[:, None] + level * len(top)
                passes.advance(token_ids[:, :1], depths, above, outputs)
        return [_tree(self, drawn) for drawn in torch.stack(levels, dim=1).tolist()]


@cache
def _places(levels: int) -> tuple[tuple[int, int], ...]:
    places = [(level, rank) for level in range(levels) for rank in range(len(_PROB_BY_RANK))]
    return tuple(sorted(places, key=_prob, reverse=True))


def _prob(place: tuple[int, int]) -> float:
    level, rank = place
    return _PROB_BY_RANK[0] ** level * _PROB_BY_RANK[rank]


def _tree(builder: SampledTrees, levels: list[list[list[float]]]) -> TokenTree:
    drawn = [
        [(int(token), logit) for token, logit in zip(*level, strict=True) if logit > _LOWEST_SCORE]
        for level in levels
    ]
    depth = len(list(takewhile(bool, drawn)))  # Where every token is banned, the chain ends.
    places = [
        (level, rank)
        for level, rank in builder.places
        if level < depth and rank < len(drawn[level])
    ]
    parents = [places.index((level - 1, 0)) + 1 if level else 0 for level, _ in places]
    return TokenTree(
        tuple(drawn[level][rank][0] for level, rank in places),
        tuple(parents),
        tuple(map(_prob, places)),
        tuple(
            Draw(parent, *zip(*drawn[level], strict=True))
            for parent, (level, rank) in zip(parents, places, strict=True)
            if not rank
        ),
    )
