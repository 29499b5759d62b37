"""Speculates while that beats plain decoding, and backs off for a while when it does not."""

import math
from collections.abc import Sequence
from itertools import accumulate

from draftwire.tree import TokenTree
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.speculation.policy.calibration import Calibration
from draftwire_gateway.speculation.policy.fixed import (
    Budget,
    FixedPolicy,
    Load,
    Outcome,
    VerifiedTrees,
)
from draftwire_gateway.speculation.policy.pass_times import MEMORY_ROUNDS, PassTimes

# On graphs a larger tree takes a draft pass more, however unlikely its nodes are.
_MAX_NODES, _MAX_NODES_ON_GRAPHS = 31, 15
# The prior: the tokens that trees of these sizes usually get accepted, and its weight in rounds.
_PRIOR_ACCEPTED, _PRIOR_WEIGHT = {1: 0.7, 3: 1.3, 9: 2.0}, 4.0
_DECAY, _SLOW_DECAY, _SMOOTHING, _OPTIMISM = 0.96, 0.985, 0.15, 3
# The share of all time that may go to retries, and again to timing plain steps.
_EXPLORATION = 0.01
_MIN_BACKOFF_ROUNDS, _MAX_BACKOFF_SECONDS = 16, 120


class AdaptivePolicy(FixedPolicy):
    def __init__(self, max_rows: int) -> None:
        super().__init__(max_rows, _MAX_NODES)
        self._times = PassTimes()
        # As of the latest budget: a plain step's seconds, and its tokens a second.
        self._step, self._plain_rate, self._speedup = 0.0, math.inf, 1.0
        self._forget()

    def _forget(self) -> None:
        """Ends a backoff. Nothing that led to it is kept, so nothing can prolong it."""
        self._calibration = Calibration()
        # Of pruning: the nodes that it leaves a request, and the best probability that it drops.
        self._usual_nodes = self._dropped_prob = 0.0
        # In plain steps: what recent speculation gave, what it took, and what one draft takes.
        self._gained = self._spent = self._draft_cost = 0.0
        self._prior_weight = _PRIOR_WEIGHT
        self._prefill_seconds_per_token = self._lost_seconds = 0.0
        self._backoff_seconds, self._slowdown = math.inf, 1.0

    def budget(self, load: Load) -> Budget:
        room, requests = super().budget(load), load.requests
        if not room.nodes:
            return room
        interval = _MIN_BACKOFF_ROUNDS + max(self._speedup - 1, 0) / _EXPLORATION
        if self._times.age(requests) > min(interval, MEMORY_ROUNDS):
            is_off = self._speedup < 1
            return Budget(0, Fallback.DOES_NOT_PAY if is_off else Fallback.TIMING_PLAIN_STEP)
        self._step, *seconds = self._times.seconds(
            requests * (1 + n) for n in (0, *_PRIOR_ACCEPTED)
        )
        self._plain_rate, trust = requests / self._step, self._calibration.factor
        # Half of the draft's cost, since a smaller tree would take fewer passes.
        prior, prior_nodes = max(
            ((1 + accepted * min(trust, 1)) / (each / self._step + self._draft_cost / 2), nodes)
            for (nodes, accepted), each in zip(_PRIOR_ACCEPTED.items(), seconds, strict=True)
        )
        gained = self._gained + self._prior_weight * prior
        self._speedup = gained / (self._spent + self._prior_weight)
        if self._speedup <= 1:
            return Budget(0, Fallback.DOES_NOT_PAY)

        self._usual_nodes = self._usual_nodes or prior_nodes
        most = _MAX_NODES_ON_GRAPHS if load.graphs else _MAX_NODES
        wanted = min(math.ceil(self._usual_nodes * 1.15 + 0.5), most)
        # The drafter weighs a pass by its own probabilities, whose error compounds with the depth.
        price = self._speedup * self._plain_rate / max(trust, 0.4) ** 3
        fallback = room.fallback if room.nodes < wanted else None
        return Budget(min(wanted, room.nodes), fallback, price, self._dropped_prob)

    def prefill_pays(self, tokens: float, tokens_left: int, other_seconds: float = 0) -> bool:
        # Answers often end before their limit.
        saved = 0.85 * min(tokens_left, 192) * (1 - 1 / self._speedup) / self._plain_rate
        return tokens * self._prefill_seconds_per_token + other_seconds <= saved

    def prune(self, load: Load, trees: Sequence[TokenTree]) -> list[TokenTree]:
        """Keeps the batch's likeliest nodes, as far as their tokens are worth their rows."""
        pool = sorted(  # A parent comes before its children, being as likely and lower in number.
            (-prob, node, index)
            for index, tree in enumerate(trees)
            for node, prob in enumerate(self._calibration.probs(tree), start=1)
        )
        accepted = accumulate((-prob for prob, _, _ in pool), initial=0.0)
        seconds = self._times.seconds(
            range(load.requests, load.requests + len(pool) + 1), _OPTIMISM
        )
        rate = self._speedup * self._plain_rate
        worth = [tokens - rate * each for tokens, each in zip(accepted, seconds, strict=True)]
        count = worth.index(max(worth))
        kept: list[list[int]] = [[] for _ in trees]
        for _, node, index in pool[:count]:
            kept[index].append(node)
        usual = max(round(self._usual_nodes), 1)
        claimed = [trees[index].probs[node - 1] for _, node, index in pool[count : count + 1]]
        dropped = next((each for each in claimed if 0 <= each <= 1), 0)
        self._dropped_prob += _SMOOTHING * (dropped - self._dropped_prob)
        self._usual_nodes += _SMOOTHING * (count / len(trees) - self._usual_nodes)
        # Pruning by a drawn token's own probability would bias rejection sampling.
        pairs = zip(trees, kept, strict=True)
        return [t.prefix(usual) if t.draws else t.keeping(sorted(nodes)) for t, nodes in pairs]

    def note_prefill(self, tokens: int, seconds: float) -> None:
        self._prefill_seconds_per_token = seconds / tokens
        self._note_loss(seconds)

    def note_idle(self, seconds: float) -> None:
        self._backoff_seconds -= seconds if self._speedup < 1 else 0

    def note_round(self, load: Load, outcome: Outcome) -> None:
        self._slowdown *= self._times.note(outcome.rows, outcome.verify_seconds)
        # A gain too small to repay a prefill gives way to the prior more slowly than a loss does.
        decay = _DECAY if outcome.trees or self._speedup <= 1 else _SLOW_DECAY
        self._gained, self._spent = self._gained * decay, self._spent * decay
        if not outcome.trees:
            self._backoff_seconds -= outcome.verify_seconds
            if self._backoff_seconds < 0 or self._slowdown < 0.7:
                self._forget()  # The second case: other load has gone.
        elif not load.prompt_rows:
            gained = 1 + sum(len(ids) - 1 for _, ids in outcome.trees) / load.requests
            drafting = outcome.draft_seconds / self._step
            spent = drafting + outcome.verify_seconds / self._step
            self._gained, self._spent = self._gained + gained, self._spent + spent
            self._prior_weight = max(self._prior_weight * decay, 1)
            self._draft_cost += (drafting - self._draft_cost) * (0.2 if self._draft_cost else 1)
            self._prefill_seconds_per_token *= 0.995  # So that one slow chunk is forgotten.
            self._note_loss((spent - gained) * self._step)

    def note_trees(self, trees: VerifiedTrees) -> None:
        for tree, token_ids in trees:
            self._calibration.note(tree, token_ids)

    def _note_loss(self, seconds: float) -> None:
        """Sets how long a backoff would last, if the drafter were not used again."""
        self._lost_seconds = max(self._lost_seconds + seconds, 0)
        wait = max(self._lost_seconds / _EXPLORATION, _MIN_BACKOFF_ROUNDS * self._step)
        self._backoff_seconds = min(wait, _MAX_BACKOFF_SECONDS)
        self._slowdown = 1.0  # Of the target, from now on.
