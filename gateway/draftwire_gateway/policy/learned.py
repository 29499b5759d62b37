"""Spends each round's rows where they buy the most tokens a second."""

import math
from collections.abc import Sequence

import numpy as np

from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.policy.calibration import Calibration
from draftwire_gateway.policy.cost_curve import Floats
from draftwire_gateway.policy.interface import Budget, Load, Probe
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
# Of the target's time, for each kind of probe, while speculation does not pay.
_PROBE_SHARE = 0.005
_PROBE_NODES, _WHOLE_PROBE_NODES = 4, 2
_MOST_EARNED = 0.8


class LearnedPolicy:
    def __init__(self, target: target_pb2.TargetServiceInfoResponse) -> None:
        self.timings = Timings(target)
        self._max_rows = target.max_pass_rows
        self._calibration = Calibration()
        self._outlook = Outlook()
        self._usual_rows = 1
        # By whether it took the whole batch, on the clock of `timings.verified_seconds`.
        self._probed_at = {False: 0.0, True: 0.0}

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

    def catches_up(self, budget: Budget, seconds: float, tokens_left: int) -> bool:
        saved = budget.seconds_saved_per_token * min(tokens_left, _HORIZON_TOKENS)
        return budget.is_probe or seconds <= saved

    def probe(self, load: Load, backlogs: Sequence[float]) -> Probe | None:
        """One request's small tree is cheap, and so can be frequent. But only the whole batch,
        unpruned, shows what drafting for all and verifying their rows cost."""
        timings, room = self.timings, first_rung(_PROBE_NODES, load, self._max_rows).nodes
        rate = load.requests / timings.verify.expected(load.requests)
        for is_whole in (True, False) if room else ():
            requests = len(backlogs) if is_whole else 1
            allowance = (timings.verified_seconds - self._probed_at[is_whole]) * _PROBE_SHARE
            allowance -= sum(backlogs[:requests])
            nodes = min(room, _WHOLE_PROBE_NODES) if is_whole else room
            if allowance > 0 and self._probe_seconds(load, requests, nodes, is_whole) < allowance:
                self._probed_at[is_whole] = timings.verified_seconds
                price = 0 if is_whole else rate
                return Probe(requests, Budget(nodes, None, nodes, price, is_probe=True))
        return None

    def prune(self, load: Load, budget: Budget, trees: Sequence[TokenTree]) -> list[TokenTree]:
        if not budget.is_probe:
            self._probed_at = dict.fromkeys(self._probed_at, self.timings.verified_seconds)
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

    def _probe_seconds(self, load: Load, requests: int, nodes: int, is_unpruned: bool) -> float:
        """Near the point where speculation pays, a probe earns most of its cost back."""
        verify, drafting = self.timings.verify, self.timings.draft.expected(requests)
        accepted, plain = (
            self._outlook.accepted_tokens(requests, nodes),
            verify.expected(load.requests),
        )
        earned = max(
            (1 + accepted[count] / load.requests) * plain - verify.expected(load.requests + count)
            for count in ([requests * nodes] if is_unpruned else range(len(accepted)))
        )
        return drafting - min(float(earned), _MOST_EARNED * drafting)

    def _pass_seconds(self, rows: int, count: int) -> Floats:
        """For that many rows, and for each number after it."""
        return self.timings.verify.hopeful(rows + np.arange(count), max(self._usual_rows, rows))

    def _seconds_beside_prompts(self, rows: int, count: int) -> Floats:
        """What more rows add. Such sizes are too many to learn, so each costs the mean."""
        return self.timings.verify.expected(rows) / rows * np.arange(count, dtype=np.float64)
