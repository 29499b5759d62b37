"""Speculates as much as measures as a gain on this machine, at this load, on this text."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.speculation.policy.calibration import Calibration
from draftwire_gateway.speculation.policy.fixed import (
    Budget,
    FixedPolicy,
    Load,
    Outcome,
)
from draftwire_gateway.speculation.policy.pass_times import MEMORY_ROUNDS, PassTimes
from draftwire_gateway.speculation.policy.payoff import (
    EXPLORATION,
    MIN_BACKOFF_ROUNDS,
    DrafterPayoff,
)

# From the drafter. On graphs a larger tree takes a draft pass more, however unlikely its nodes are.
_MAX_DRAFTED, _MAX_DRAFTED_ON_GRAPHS = 31, 15
# The tokens that a usual drafter's trees of these sizes get accepted.
_PRIOR_ACCEPTED = {1: 0.7, 3: 1.3, 9: 2.0}
# The drafter is asked for a little more than pruning keeps, so that the budget can grow.
_HEADROOM_FACTOR, _HEADROOM_NODES = 1.15, 0.5
_PRUNING_SMOOTHING = 0.15
# A drafter's error compounds over a path, which is about this deep. Its trust is floored, so that
# one that has been wrong still gets passes with which to show that it no longer is.
_USUAL_DEPTH, _LEAST_TRUST = 3, 0.4
# How low an untried number of rows is priced. See PassTimes.seconds.
_OPTIMISM = 3

# In a copy the next round's tokens come cheap too, so time is worth at least this share of what
# this round could make of it.
_OWN_RATE_SHARE = 0.9
# One request may take this many times its even share of a pass's rows.
_MAX_SHARES = 4
# A less likely node is not worth the gateway's own time, even where its row is free.
_LEAST_PROB = 0.03
# A node this likely is always grown, and left to pruning, so that its source can show its worth.
_MAX_THRESHOLD = 0.6
# With this many tokens expected from the other sources, the drafter is not asked. Below that it
# pays even in a copy, since it foresees where the copy ends.
_ENOUGH_ACCEPTED = 36
# In plain steps: how much of what searching has saved may be spent on searches that find nothing.
_MAX_SEARCH_CREDIT = 4

# Answers often end before their limit, and seldom run far past this.
_ANSWER_SHARE, _USUAL_ANSWER_TOKENS = 0.85, 192
# A draft model's prefill may take this share of the answer's time when decoded plainly. Even if
# that is too little, it reads as much of the prompt as it needs to be of use.
_PREFILL_SHARE, _LEAST_PROMPT_TOKENS = 0.08, 512
# A round waits for this many plain steps of draft prefill, but a chunk is never shorter.
_PAUSE_STEPS, _LEAST_PREFILL_ROWS = 2.5, 64


class _Choice(NamedTuple):
    """The nodes that a round should verify."""

    nodes: list[tuple[float, int, int]]  # Minus its probability, its number, and its tree's.
    tokens: float  # Expected, the bonus tokens included.
    seconds: float


class AdaptivePolicy(FixedPolicy):
    def __init__(self, max_rows: int, *, has_slow_drafter: bool = False) -> None:
        super().__init__(max_rows, MAX_DRAFT_NODES)
        self._times = PassTimes()
        # As of the latest budget: a plain step's seconds, and its tokens a second.
        self._step, self._plain_rate = 0.0, math.inf
        self._search_credit = 0.0  # Seconds. The other sources are searched unless it is negative.
        self._search_speedup = 1.0  # What this round's trees would give without the drafter.
        self._start_over(DrafterPayoff(starts_in_backoff=has_slow_drafter))

    def _start_over(self, payoff: DrafterPayoff) -> None:
        """Nothing that led to a backoff is kept after it, so nothing can prolong it."""
        self._payoff, self._calibration = payoff, Calibration()
        # Of pruning: the nodes that it leaves a request, and the best probability that it drops.
        self._usual_nodes = self._dropped_prob = 0.0

    @property
    def _rate(self) -> float:
        """Tokens a second, which is what a second is worth."""
        return max(self._payoff.speedup, 1) * self._plain_rate

    def budget(self, load: Load) -> Budget:
        (room, no_room), requests = self._room(load), load.requests
        if not room:
            return Budget(0, no_room)
        self._search_speedup = 1.0
        interval = MIN_BACKOFF_ROUNDS + max(self._payoff.speedup - 1, 0) / EXPLORATION
        if self._times.age(requests) > min(interval, MEMORY_ROUNDS):
            is_off = load.has_drafter and self._payoff.speedup < 1
            return Budget(0, Fallback.DOES_NOT_PAY if is_off else Fallback.TIMING_PLAIN_STEP)
        self._step, *seconds = self._times.seconds(
            requests * (1 + nodes) for nodes in (0, *_PRIOR_ACCEPTED)
        )
        self._plain_rate = requests / self._step
        costs = {n: each / self._step for n, each in zip(_PRIOR_ACCEPTED, seconds, strict=True)}
        searches = self._search_credit >= 0
        if load.has_drafter:
            budget = self._drafter_budget(load, costs, room, no_room)
        else:
            budget, self._payoff.speedup = Budget(0, None if searches else Fallback.DOES_NOT_PAY), 1
        cheapest_node = min((cost - 1) / nodes for nodes, cost in costs.items())
        return budget._replace(
            merged_nodes=searches * min(room * min(requests, _MAX_SHARES), MAX_DRAFT_NODES),
            merged_min_prob=min(max(cheapest_node, _LEAST_PROB), _MAX_THRESHOLD),
            total_nodes=room * requests,
        )

    def _drafter_budget(
        self, load: Load, costs: dict[int, float], room: int, no_room: Fallback | None
    ) -> Budget:
        """`costs` has the plain steps that a pass takes, by the nodes of each request."""
        payoff, trust = self._payoff, self._calibration.factor
        # Half of the draft's cost, since a smaller tree would take fewer passes.
        prior, prior_nodes = max(
            ((1 + accepted * min(trust, 1)) / (costs[nodes] + payoff.draft_cost / 2), nodes)
            for nodes, accepted in _PRIOR_ACCEPTED.items()
        )
        if not payoff.weigh(prior):
            return Budget(0, Fallback.DOES_NOT_PAY)
        self._usual_nodes = self._usual_nodes or prior_nodes
        most = _MAX_DRAFTED_ON_GRAPHS if load.graphs else _MAX_DRAFTED
        wanted = min(math.ceil(self._usual_nodes * _HEADROOM_FACTOR + _HEADROOM_NODES), most)
        # The drafter weighs passes and nodes by its own probabilities.
        error = max(trust, _LEAST_TRUST) ** _USUAL_DEPTH
        thresholds = self._rate / error, min(self._dropped_prob / error, _MAX_THRESHOLD)
        return Budget(min(wanted, room), no_room if room < wanted else None, *thresholds)

    def needs_drafter(self, tree: TokenTree) -> bool:
        return sum(tree.probs) < _ENOUGH_ACCEPTED

    def prefill_pays(self, tokens: float, tokens_left: int, other_seconds: float = 0) -> bool:
        speedup = max(self._payoff.speedup, 1)
        saved = _expected_tokens(tokens_left) * (1 - 1 / speedup) / self._plain_rate
        return tokens * self._payoff.prefill_seconds_per_token + other_seconds <= saved

    def prompt_tokens(self, tokens_left: int) -> int:
        seconds = _PREFILL_SHARE * _expected_tokens(tokens_left) / self._plain_rate
        return max(self._prefilled_in(seconds), _LEAST_PROMPT_TOKENS)

    def prefill_rows(self) -> int:
        return max(self._prefilled_in(_PAUSE_STEPS * self._step), _LEAST_PREFILL_ROWS)

    def _prefilled_in(self, seconds: float) -> int:
        each = self._payoff.prefill_seconds_per_token
        return int(seconds / each) if each else 0

    def prune(self, load: Load, trees: Sequence[TokenTree]) -> list[TokenTree]:
        kept: list[list[int]] = [[] for _ in trees]
        for _, node, index in self._choose(load, trees).nodes:
            kept[index].append(node)
        # Pruning by a drawn token's own probability would bias rejection sampling.
        usual, pairs = max(round(self._usual_nodes), 1), zip(trees, kept, strict=True)
        return [t.prefix(usual) if t.draws else t.keeping(sorted(nodes)) for t, nodes in pairs]

    def _choose(self, load: Load, trees: Sequence[TokenTree]) -> _Choice:
        """The batch's likeliest nodes, as far as their tokens are worth their rows."""
        pool = sorted(  # A parent comes before its children, being as likely and lower in number.
            (-prob, node, index)
            for index, tree in enumerate(trees)
            for node, prob in enumerate(tree.probs, start=1)
        )[: self._room(load)[0] * load.requests]
        tokens = list(accumulate((-prob for prob, _, _ in pool), initial=float(load.requests)))
        seconds = self._times.seconds(range(load.requests, load.requests + len(tokens)), _OPTIMISM)
        drafting = self._payoff.draft_cost * self._step if self._payoff.speedup > 1 else 0
        own_rate = max(gain / (time + drafting) for gain, time in zip(tokens, seconds, strict=True))
        rate = max(self._rate, _OWN_RATE_SHARE * own_rate)
        worth = [gain - rate * time for gain, time in zip(tokens, seconds, strict=True)]
        count = worth.index(max(worth))
        return _Choice(pool[:count], tokens[count], seconds[count])

    def note_search(self, load: Load, trees: Sequence[TokenTree], seconds: float) -> None:
        choice = self._choose(load, trees)
        plain_seconds = choice.tokens / self._plain_rate
        self._search_speedup = max(plain_seconds / choice.seconds, 1)
        self._search_credit += max(plain_seconds - choice.seconds, 0) - seconds

    def note_pruning(self, trees: Sequence[TokenTree], pruned: Sequence[TokenTree]) -> None:
        pairs = zip(trees, pruned, strict=True)
        dropped = (sorted(tree.probs, reverse=True)[len(kept) :] for tree, kept in pairs)
        best = max((each[0] for each in dropped if each), default=0)
        nodes = sum(map(len, pruned)) / len(pruned)
        self._dropped_prob += _PRUNING_SMOOTHING * (best - self._dropped_prob)
        self._usual_nodes += _PRUNING_SMOOTHING * (nodes - self._usual_nodes)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        self._payoff.note_prefill(tokens, seconds, self._step)

    def note_idle(self, seconds: float) -> None:
        self._payoff.note_idle(seconds)

    def note_round(self, load: Load, outcome: Outcome) -> None:
        seconds, step = outcome.verify_seconds, self._step
        slowdown = self._times.note(outcome.rows, seconds)
        credit = self._search_credit + EXPLORATION * seconds
        self._search_credit = min(credit, _MAX_SEARCH_CREDIT * step)
        if not outcome.trees:
            # A prefill or a long copy is not time in which the drafter could have shown its worth.
            self._payoff.note_unused(min(seconds, step), slowdown)
            if self._payoff.is_stale:
                self._start_over(DrafterPayoff())
        elif not load.prompt_rows:
            accepted = outcome.other_accepted + sum(len(ids) - 1 for _, ids in outcome.trees)
            gained = (1 + accepted / load.requests) / self._search_speedup
            self._payoff.note_drafted(gained, outcome.draft_seconds / step, seconds / step, step)


def _expected_tokens(tokens_left: int) -> float:
    return _ANSWER_SHARE * min(tokens_left, _USUAL_ANSWER_TOKENS)
