"""Serves waves of requests with one of the gateway's policies, on a simulated machine."""

import itertools
import math
import random
from dataclasses import dataclass

from benchmarks.policy.drafters import (
    POSITIONS,
    Drafter,
    accepted_tokens,
    draft,
    expected_tokens,
    tree_width,
)
from benchmarks.policy.machines import SPELLS, Machine, Slowdown
from draftwire.tree import TokenTree
from draftwire_gateway.speculation.policy.adaptive import AdaptivePolicy
from draftwire_gateway.speculation.policy.fixed import (
    Budget,
    FixedPolicy,
    Load,
    RoundOutcome,
    VerifiedTrees,
)

FIXED_BUDGETS = (0, 1, 2, 3, 4, 5, 7, 10, 11, 15, 21, 31)
_PROMPT_TOKENS, _ANSWER_TOKENS = (40, 500, 60, 30), 128
# The policy sees times with noise, drift and rare stalls. The score is of the times without,
# and of each tree's expected tokens, so that luck decides no cell.
_NOISE, _DRIFT, _STALL_PROB = 0.05, 0.02, 0.01


@dataclass(frozen=True)
class Cell:
    machine: Machine
    drafter: Drafter
    requests: int
    slowdown: Slowdown = SPELLS["quiet"]
    seed: int = 0


class Simulation:
    def __init__(self, cell: Cell, nodes: int | None = None) -> None:
        self.cell, rows = cell, cell.machine.max_rows
        self.policy = AdaptivePolicy(rows) if nodes is None else FixedPolicy(rows, nodes)
        self._rng, self._drift = random.Random(cell.seed), 0.0
        self._slower, self._seconds = (1.0, 1.0), 0.0
        self._verified: VerifiedTrees = []
        self._positions = itertools.cycle(range(POSITIONS))

    def tokens_per_second(self, waves: int) -> float:
        """Counts from the first tokens on. The drafter's prefill counts, and the target's does
        not."""
        cell, tokens, self._seconds = self.cell, 0.0, 0.0
        for wave in range(waves):
            prompt, done = _PROMPT_TOKENS[wave % len(_PROMPT_TOKENS)], 0.0
            rows = min(prompt * cell.requests, cell.machine.max_rows)
            self._slower = cell.slowdown(wave / waves)
            seconds = self._seen(cell.machine.target(rows) * self._slower[0])
            self.policy.note_round(Load(0, rows), RoundOutcome(rows, 0, seconds))
            unread = [prompt] * cell.requests
            while (share := done / cell.requests / _ANSWER_TOKENS) < 1:
                self._slower = cell.slowdown((wave + share) / waves)
                done += self._round(unread, round(_ANSWER_TOKENS * (1 - share)))
            tokens += done
        return tokens / self._seconds

    def _round(self, unread: list[int], tokens_left: int) -> float:
        machine, policy, requests = self.cell.machine, self.policy, self.cell.requests
        budget = policy.budget(load := Load(requests, 0, machine.graphs))
        policy.note_trees(self._verified)  # The policy learns one budget late, as in the gateway.
        self._verified = []
        drafted = self._prefill(unread, tokens_left) if budget.nodes else 0
        positions = [next(self._positions) for _ in range(drafted)]
        proposed, draft_seconds = self._draft(positions, budget) if drafted else ([], 0.0)
        calibrated = list(map(policy.calibrated, proposed))
        trees = policy.prune(load, calibrated, proposed) if drafted else []
        rows = requests + sum(map(len, trees))
        verify_seconds = self._spend(machine.rpc + machine.target(rows) * self._slower[0])
        honesty = self.cell.drafter.honesty
        if isinstance(policy, AdaptivePolicy):
            pairs = zip(trees, positions, strict=True)
            paths = (accepted_tokens(*each, honesty, self._rng) for each in pairs)
            self._verified = list(zip(proposed, paths, strict=True))
            policy.note_round(
                load, RoundOutcome(rows, draft_seconds, verify_seconds, self._verified)
            )
        return requests + sum(
            expected_tokens(tree.token_ids, tree.parents, position, honesty) - 1
            for tree, position in zip(trees, positions, strict=True)
        )

    def _prefill(self, unread: list[int], tokens_left: int) -> int:
        """Prefills a pass at a time, as the gateway does. Returns how many requests are ready."""
        while True:
            tokens = 0
            for index, count in enumerate(unread):
                if count and self.policy.prefill_pays(count, tokens_left):
                    taken = min(count, self.cell.machine.max_rows - tokens)
                    unread[index], tokens = count - taken, tokens + taken
            if not tokens:
                return unread.count(0)
            seconds = self.cell.machine.rpc + self._draft_pass(tokens)
            self.policy.note_prefill(tokens, self._spend(seconds))

    def _draft(self, positions: list[int], budget: Budget) -> tuple[list[TokenTree], float]:
        machine = self.cell.machine
        on_graphs = bool(machine.graphs)
        each = self._draft_pass(len(positions) * tree_width(budget.nodes, on_graphs=on_graphs))
        trees, passes = draft(positions, budget, each, on_graphs=on_graphs)
        return trees, self._spend(machine.rpc + machine.per_tree * len(trees) + passes * each)

    def _draft_pass(self, rows: int) -> float:
        return self.cell.machine.draft(rows) * self.cell.drafter.slowness * self._slower[1]

    def _spend(self, seconds: float) -> float:
        self._seconds += seconds
        return self._seen(seconds)

    def _seen(self, seconds: float) -> float:
        self._drift = 0.98 * self._drift + self._rng.gauss(0, _DRIFT)
        stall = 4 if self._rng.random() < _STALL_PROB else 1
        return seconds * stall * math.exp(self._drift + self._rng.gauss(0, _NOISE))


def over_best_fixed(cell: Cell, waves: int) -> float:
    """The adaptive policy's speed over the best fixed budget's, which may be zero."""
    fixed = (Simulation(cell, nodes).tokens_per_second(waves) for nodes in FIXED_BUDGETS)
    return Simulation(cell).tokens_per_second(waves) / max(fixed)
