"""Spends each round's rows where they buy the most tokens a second."""

import math
from collections.abc import Sequence

import numpy as np

from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.policy.calibration import Calibration
from draftwire_gateway.policy.cost_curve import Floats
from draftwire_gateway.policy.interface import Budget, Load
from draftwire_gateway.policy.ladder import first_rung
from draftwire_gateway.policy.outlook import Outlook
from draftwire_gateway.policy.timings import Timings

# Past this, a node is so seldom accepted that drafting it costs more than it gains. On graphs a
# larger tree takes a pass more, however unlikely its nodes are.
_MAX_NODES, _MAX_NODES_ON_GRAPHS = 31, 15
_CANDIDATES_PER_NODE = 1.5
# The drafter's chances are not calibrated, so it is asked for weaker nodes than would pay.
_LEAST_CHANCE_MARGIN, _LEAST_CHANCE = 0.7, 0.005
# Answers often end before their limit, so no more tokens than this are counted on.
_HORIZON_TOKENS = 256
# Of the target's time, while speculation does not pay.
_PROBE_SHARE = 0.01
_PROBE_NODES = 4
_MOST_EARNED = 0.8


class LearnedPolicy:
    def __init__(self, target: target_pb2.TargetServiceInfoResponse) -> None:
        self.timings = Timings(target)
        self._max_rows = target.max_pass_rows
        self._calibration = Calibration()
        self._outlook = Outlook()
        self._usual_rows = 1
        self._drafted_at = 0.0  # On the clock of `timings.verified_seconds`.

    def budget(self, load: Load) -> Budget:
        most_nodes = _MAX_NODES_ON_GRAPHS if load.graphs else _MAX_NODES
        room = first_rung(most_nodes, load, self._max_rows)
        if not room.nodes:
            return room
        requests, timings = load.requests, self.timings
        accepted = self._outlook.accepted_tokens(requests, room.nodes)
        seconds = self._pass_seconds(requests, len(accepted))
        drafting = timings.draft.expected(requests) * timings.exposure
        rates = (requests + accepted) / (seconds + drafting)
        nodes = int(rates.argmax())
        rate = float(rates[nodes])
        saved = float(seconds[0]) / requests - 1 / rate
        if load.crowding_rows:
            # The prompts have taken the cheap rows. Time is still worth what decoding makes of it.
            seconds = self._seconds_beside_prompts(requests + load.crowding_rows, len(accepted))
            profits = accepted - rate * (seconds + drafting)
            nodes = int(profits.argmax()) if profits.max() > 0 else 0
        if not nodes or saved <= 0:
            return Budget(0, Fallback.DOES_NOT_PAY)
        each = math.ceil(nodes / requests)
        # A round in which little is sure has spare rows, at the price of those before the last.
        least_chance = min(
            accepted[nodes] - accepted[nodes - 1], rate * (seconds[nodes] - seconds[0]) / nodes
        )
        return Budget(
            nodes=min(each + 1, room.nodes),  # One more shows whether more would pay.
            fallback=room.fallback if each == room.nodes else None,
            candidates=min(math.ceil(each * _CANDIDATES_PER_NODE) + 1, room.nodes),
            tokens_per_second=rate,
            least_chance=max(float(least_chance) * _LEAST_CHANCE_MARGIN, _LEAST_CHANCE),
            seconds_saved_per_token=saved,
        )

    def catches_up(self, budget: Budget, unread_tokens: int, tokens_left: int) -> bool:
        saved = budget.seconds_saved_per_token * min(tokens_left, _HORIZON_TOKENS)
        return unread_tokens * self.timings.seconds_per_unread_token <= saved

    def probe(self, load: Load, unread_tokens: int) -> Budget | None:
        timings, nodes = self.timings, first_rung(_PROBE_NODES, load, self._max_rows).nodes
        seconds = np.array([timings.verify.expected(load.requests + n) for n in range(nodes + 1)])
        rate = load.requests / float(seconds[0])
        # Near the point where speculation pays, a probe earns most of its cost back.
        drafting = timings.draft.expected(1)
        profits = self._outlook.accepted_tokens(1, nodes) / rate - (seconds - seconds[0])
        earned = min(float(profits.max()), _MOST_EARNED * drafting)
        cost = drafting - earned + unread_tokens * timings.seconds_per_unread_token
        if not nodes or cost > (timings.verified_seconds - self._drafted_at) * _PROBE_SHARE:
            return None
        self._drafted_at = timings.verified_seconds
        return Budget(
            nodes, candidates=nodes, tokens_per_second=rate, seconds_saved_per_token=math.inf
        )

    def prune(self, load: Load, budget: Budget, trees: Sequence[TokenTree]) -> list[TokenTree]:
        self._drafted_at = self.timings.verified_seconds
        rows = load.requests + load.crowding_rows
        pool: list[tuple[float, int, int]] = []
        for index, tree in enumerate(trees):
            chances = self._calibration.chances(tree)
            self._outlook.note(chances, was_cut=len(tree) >= budget.nodes)
            if tree.draws:  # Pruning by a drawn token's chance would bias the sample.
                rows += len(tree)
            else:
                pool += [(-chance, node, index) for node, chance in enumerate(chances, 1) if chance]
        pool.sort()  # A parent comes before its children, being as likely and lower in number.
        accepted = np.cumsum([0, *(-chance for chance, _, _ in pool)])
        cost = self._seconds_beside_prompts if load.crowding_rows else self._pass_seconds
        seconds = cost(rows, len(accepted))
        count = int((accepted - budget.tokens_per_second * seconds).argmax())
        if not load.prompt_rows:
            self._usual_rows = rows + count

        kept: list[list[int]] = [[] for _ in trees]
        for _, node, index in pool[:count]:
            kept[index].append(node)
        pairs = zip(trees, kept, strict=True)
        return [tree if tree.draws else tree.keeping(sorted(nodes)) for tree, nodes in pairs]

    def note_outcome(self, proposed: TokenTree, token_ids: Sequence[int]) -> None:
        self._calibration.note(proposed, token_ids)

    def _pass_seconds(self, rows: int, count: int) -> Floats:
        """For that many rows, and for each number after it."""
        return self.timings.verify.hopeful(rows + np.arange(count), max(self._usual_rows, rows))

    def _seconds_beside_prompts(self, rows: int, count: int) -> Floats:
        """What more rows add. Such sizes are too many to learn, so each costs the mean."""
        return self.timings.verify.expected(rows) / rows * np.arange(count, dtype=np.float64)
