"""Sets each round's budget from the times and the acceptance that it measures while serving."""

import math
from collections import Counter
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
    RoundOutcome,
)
from draftwire_gateway.speculation.policy.pass_times import MEMORY_ROUNDS, PassTimes
from draftwire_gateway.speculation.policy.payoff import (
    EXPLORATION,
    MIN_BACKOFF_ROUNDS,
    DrafterPayoff,
)

# The drafter is asked for at most this many nodes, which is a size that it has graphs for.
_MAX_DRAFTED = 31
# On graphs a larger tree than this takes one more draft pass, however unlikely its nodes are.
_SMALL_TREE_ON_GRAPHS = 15
# That fifth pass adds a quarter to the draft's time, and half a token for a usual drafter.
_EXTRA_PASS_SHARE, _EXTRA_PASS_TOKENS = 0.25, 0.5
# A usual drafter gets this many tokens accepted from a tree of each size.
_PRIOR_ACCEPTED = {1: 0.7, 3: 1.3, 9: 2.0}
# Those trees are small and take few passes, so they are charged this share of the drafter's cost.
_PRIOR_COST_SHARE = 0.5
# The drafter is asked for a little more than pruning keeps, so that the budget can grow.
_HEADROOM_FACTOR, _HEADROOM_NODES = 1.15, 0.5
# A round has this share in a running mean, which so follows the last seven or so.
_SMOOTHING = 0.15
# A drafter's error compounds over a path, which is about this deep.
_USUAL_DEPTH = 3
# Trust has a floor, so that a drafter that has been wrong gets passes in which to be right again.
_LEAST_TRUST = 0.4
# An untried number of rows is priced on a cubic between its neighbours, so low that it gets tried.
_OPTIMISM = 3

# While text is being copied, the next round will be quick too. So a row's time is priced at no less
# than this share of the tokens a second that the copy gives.
_COPY_RATE_SHARE = 0.9
# One request may take this many times its even share of a pass's rows.
_MAX_SHARES = 4
# A less likely node is not worth the gateway's own time, even where its row is free.
_LEAST_PROB = 0.03
# A node this likely is always grown, and left to pruning, so that its weights can be learned.
_MAX_THRESHOLD = 0.6
# The drafter is not asked if the other sources promise this many tokens, or this share of the rest
# of the answer. Below that it pays even in a copy, since it foresees where the copy ends.
_ENOUGH_ACCEPTED, _ENOUGH_SHARE = 36, 0.75
# Searches that find nothing may spend this many plain steps of what earlier ones saved.
_MAX_SEARCH_CREDIT = 4
# One search is charged at most this many plain steps, so that a stall does not end them for long.
_MAX_SEARCH_COST = 0.5

# Answers often end before their limit, so only this share of it is expected.
_ANSWER_SHARE = 0.85
# Answers seldom run far past this length, so a higher limit promises no more.
_USUAL_ANSWER_TOKENS = 192
# A draft model's prefill may take this share of the time that plain decoding needs for the answer.
_PREFILL_SHARE = 0.08
# Whatever that costs, a draft model needs this much of a prompt to be of use.
_LEAST_PROMPT_TOKENS = 512
# Every stream pauses during a draft prefill, so a round waits for only this many plain steps of it.
_PAUSE_STEPS = 2.5
# A shorter chunk of draft prefill would be mostly overhead.
_LEAST_PREFILL_ROWS = 64


class _Pool(NamedTuple):
    """A batch's nodes, the likeliest first."""

    # Each entry is minus the node's probability, the node's number, and its tree's index.
    nodes: list[tuple[float, int, int]]
    # Entry i is the expected tokens and seconds of a pass with the first i nodes.
    passes: list[tuple[float, float]]


class AdaptivePolicy(FixedPolicy):
    def __init__(self, max_rows: int, *, has_slow_drafter: bool = False) -> None:
        super().__init__(max_rows, MAX_DRAFT_NODES)
        self._times = PassTimes()
        # Each budget updates a plain step's seconds, and its tokens a second.
        self._step, self._plain_rate = 0.0, math.inf
        self._search_credit = 0.0  # The other sources are searched unless these seconds run out.
        self._search_speedup = 1.0  # This round's trees would give this without the drafter.
        self._start_over(DrafterPayoff(starts_in_backoff=has_slow_drafter))

    def _start_over(self, payoff: DrafterPayoff) -> None:
        """Nothing that led to a backoff is kept after it, so nothing can prolong it."""
        self._payoff, self._calibration = payoff, Calibration()
        # Pruning usually keeps this many of the drafter's nodes, and drops one this likely.
        self._usual_nodes = self._dropped_prob = 0.0

    @property
    def _rate(self) -> float:
        """The usual tokens a second, at which time is priced."""
        return max(self._payoff.over_plain, 1) * self._plain_rate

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
        cheapest_node = min((cost - 1) / nodes for nodes, cost in costs.items())
        if load.has_drafter:
            budget = self._drafter_budget(load, costs, room, no_room)
        else:
            budget = Budget(0, None if searches else Fallback.DOES_NOT_PAY)
            self._payoff.speedup = self._payoff.over_plain = 1
        return budget._replace(
            even_nodes=room,
            merged_nodes=searches * min(room * min(requests, _MAX_SHARES), MAX_DRAFT_NODES),
            merged_min_prob=min(max(cheapest_node, _LEAST_PROB), _MAX_THRESHOLD),
        )

    def _drafter_budget(
        self, load: Load, costs: dict[int, float], room: int, no_room: Fallback | None
    ) -> Budget:
        """`costs` has the plain steps that a pass takes, by the nodes of each request."""
        payoff, trust = self._payoff, self._calibration.factor
        draft_cost = payoff.draft_cost * _PRIOR_COST_SHARE
        prior, prior_nodes = max(
            ((1 + accepted * min(trust, 1)) / (costs[nodes] + draft_cost), nodes)
            for nodes, accepted in _PRIOR_ACCEPTED.items()
        )
        if not payoff.weigh(prior):
            return Budget(0, Fallback.DOES_NOT_PAY)
        self._usual_nodes = self._usual_nodes or prior_nodes
        most = self._most_on_graphs(load.requests) if load.graphs else _MAX_DRAFTED
        wanted = min(math.ceil(self._usual_nodes * _HEADROOM_FACTOR + _HEADROOM_NODES), most)
        # The drafter weighs a pass by its own probabilities.
        tokens_per_second = self._rate / max(trust, _LEAST_TRUST) ** _USUAL_DEPTH
        return Budget(
            min(wanted, room),
            no_room if room < wanted else None,
            tokens_per_second,
            self._dropped_prob,
        )

    def _most_on_graphs(self, requests: int) -> int:
        sizes = _SMALL_TREE_ON_GRAPHS, _MAX_DRAFTED
        small, large = self._times.seconds((requests * (1 + n) for n in sizes), _OPTIMISM)
        steps = (large - small) / self._step + self._payoff.draft_cost * _EXTRA_PASS_SHARE
        tokens = _EXTRA_PASS_TOKENS * min(self._calibration.factor, 1) ** _USUAL_DEPTH
        return _MAX_DRAFTED if tokens > steps * self._payoff.over_plain else _SMALL_TREE_ON_GRAPHS

    def needs_drafter(self, tree: TokenTree, tokens_left: int) -> bool:
        return sum(tree.probs) < min(_ENOUGH_ACCEPTED, _ENOUGH_SHARE * (tokens_left - 1))

    def prefill_pays(self, tokens: float, tokens_left: int, other_seconds: float = 0) -> bool:
        speedup = max(self._payoff.speedup, 1)
        saved = _expected_tokens(tokens_left) * (1 - 1 / speedup) / self._plain_rate
        each = self._payoff.prefill_seconds_per_token * self._payoff.prefill_discount
        return tokens * each + other_seconds <= saved

    def prompt_tokens(self, tokens_left: int) -> int:
        seconds = _PREFILL_SHARE * _expected_tokens(tokens_left) / self._plain_rate
        return max(self._prefilled_in(seconds), _LEAST_PROMPT_TOKENS)

    def prefill_rows(self) -> int:
        return max(self._prefilled_in(_PAUSE_STEPS * self._step), _LEAST_PREFILL_ROWS)

    def _prefilled_in(self, seconds: float) -> int:
        each = self._payoff.prefill_seconds_per_token
        return int(seconds / each) if each else 0

    def prune(
        self, load: Load, trees: Sequence[TokenTree], drafted: Sequence[TokenTree | None] = ()
    ) -> list[TokenTree]:
        """Keeps the batch's likeliest nodes, as far as their tokens are worth their rows."""
        pool = self._pool(load, trees)
        rate = max(self._rate, _COPY_RATE_SHARE * self._search_speedup * self._plain_rate)
        worth = [tokens - rate * seconds for tokens, seconds in pool.passes]
        chosen = pool.nodes[: worth.index(max(worth))]
        # Pruning by a drawn token's own probability would bias rejection sampling.
        usual = max(round(self._usual_nodes), 1)
        drawn = {index: tree.prefix(usual) for index, tree in enumerate(trees) if tree.draws}
        room = self._room(load)[0] * len(trees) - sum(map(len, drawn.values()))
        kept: list[list[int]] = [[] for _ in trees]
        for _, node, index in [each for each in chosen if each[2] not in drawn][:room]:
            kept[index].append(node)
        counts = Counter(index for _, _, index in chosen)
        if asked := [(tree, counts[i]) for i, tree in enumerate(drafted) if tree is not None]:
            self._note_pruning(asked)
        return [drawn.get(i) or tree.keeping(sorted(kept[i])) for i, tree in enumerate(trees)]

    def _note_pruning(self, asked: Sequence[tuple[TokenTree, int]]) -> None:
        """Takes each of the drafter's trees, and how many nodes its request was worth."""
        nodes = sum(min(len(tree), kept) for tree, kept in asked) / len(asked)
        claimed = (tree.probs[kept] for tree, kept in asked if kept < len(tree))
        dropped = max((prob for prob in claimed if 0 <= prob <= 1), default=0)
        self._dropped_prob += _SMOOTHING * (dropped - self._dropped_prob)
        self._usual_nodes += _SMOOTHING * (nodes - self._usual_nodes)

    def _pool(self, load: Load, trees: Sequence[TokenTree]) -> _Pool:
        nodes = sorted(  # A parent comes before its children, being as likely and lower in number.
            (-prob, node, index)
            for index, tree in enumerate(trees)
            for node, prob in enumerate(tree.probs, start=1)
        )[: self._room(load)[0] * len(trees)]
        tokens = accumulate((-prob for prob, _, _ in nodes), initial=float(load.requests))
        rows = range(load.requests, load.requests + len(nodes) + 1)
        return _Pool(nodes, list(zip(tokens, self._times.seconds(rows, _OPTIMISM), strict=True)))

    def note_search(self, load: Load, trees: Sequence[TokenTree], seconds: float) -> None:
        tokens, took = max(self._pool(load, trees).passes, key=lambda each: each[0] / each[1])
        plain_seconds = tokens / self._plain_rate
        self._search_speedup = max(plain_seconds / took, 1)
        seconds = min(seconds, _MAX_SEARCH_COST * self._step)
        self._search_credit += max(plain_seconds - took, 0) - seconds

    def note_prefill(self, tokens: int, seconds: float) -> None:
        self._payoff.note_prefill(tokens, seconds, self._step)

    def note_idle(self, seconds: float) -> None:
        self._payoff.note_idle(seconds)

    def note_round(self, load: Load, outcome: RoundOutcome) -> None:
        seconds, step = outcome.verify_seconds, self._step
        slowdown = self._times.note(outcome.rows, seconds)
        credit = self._search_credit + EXPLORATION * seconds
        self._search_credit = min(credit, _MAX_SEARCH_CREDIT * step)
        if not outcome.trees:
            self._payoff.note_unused(seconds, slowdown, step)
            if self._payoff.is_stale:
                self._start_over(DrafterPayoff())
        elif not load.prompt_rows:
            accepted = outcome.other_accepted + sum(len(ids) - 1 for _, ids in outcome.trees)
            # The pass counts at its usual time, so that a stall is not blamed on the drafter.
            [usual] = self._times.seconds([outcome.rows])
            outcome = outcome._replace(verify_seconds=usual)
            self._payoff.note_drafted(
                1 + accepted / load.requests, self._search_speedup, outcome, step
            )


def _expected_tokens(tokens_left: int) -> float:
    return _ANSWER_SHARE * min(tokens_left, _USUAL_ANSWER_TOKENS)
