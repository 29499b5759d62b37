"""Whether the drafter repays its time, and when to try one again that did not."""

import math

from draftwire_gateway.speculation.policy.fixed import RoundOutcome

# This share of all time may go to each kind of trial.
EXPLORATION = 0.01
# Trials are at least this many rounds apart, however little they cost.
MIN_BACKOFF_ROUNDS = 16
# Idle time counts towards this limit alone, since a trial costs only a busy server.
_MAX_BACKOFF_SECONDS = 120
# Once the target takes this share of its time when the drafter lost, other load has probably gone.
_LOAD_GONE = 0.7
# The prior counts for this many rounds at first, and falls to one as real rounds arrive.
_PRIOR_WEIGHT = 4.0
# A few unlucky rounds say little, so a trial lasts this many unless it loses this many plain steps.
_TRIAL_ROUNDS, _TRIAL_LOSS = 12, 2.5
# A round is remembered for about 25 more.
_DECAY = 0.96
# A gain that is too small to repay a prefill is not measured again. It gives way to the prior at
# this slower rate, so that the prefill is seldom tried.
_UNUSED_DECAY = 0.985
# The drafter's cost is a running mean of about five rounds, since it changes with the budget.
_DRAFT_COST_SMOOTHING = 0.2
# A prefill's measured cost shrinks by this each round, so that one slow chunk cannot keep every
# later prompt from being prefilled.
_PREFILL_DECAY = 0.995


class DrafterPayoff:
    """Gains and costs are in plain steps, so that they outlast a change of the machine's speed."""

    def __init__(self, *, starts_in_backoff: bool = False) -> None:
        self.draft_cost = math.inf if starts_in_backoff else 0.0  # One round's drafting costs this.
        self.prefill_seconds_per_token = 0.0  # It is zero until a prefill has been measured.
        self.prefill_discount = 1.0
        # `weigh` sets the speedups over the other sources alone, and over plain decoding.
        self.speedup = self.over_plain = 1.0
        self._tokens = self._gained = self._spent = 0.0
        self._prior_weight = _PRIOR_WEIGHT
        self._rounds, self._lost_steps = 0, 0.0  # These count drafted rounds, and no prefill.
        self._lost_seconds = 0.0
        # A backoff ends when this much busy time, or this much of any time, has passed.
        self._busy_seconds = math.inf
        self._seconds: float = _MAX_BACKOFF_SECONDS if starts_in_backoff else math.inf
        self._slowdown = 1.0  # The target has slowed by this since the drafter was last used.

    @property
    def is_stale(self) -> bool:
        """Whether the backoff is over, so that the policy should measure the drafter afresh."""
        has_lost = self._lost_seconds > 0
        is_over = min(self._busy_seconds, self._seconds) < 0
        return is_over or (has_lost and self._slowdown < _LOAD_GONE)

    def weigh(self, prior: float) -> bool:
        """Whether the drafter pays, given the speedup that a usual one would have at this load."""
        assumed, spent = self._prior_weight * prior, self._spent + self._prior_weight
        self.speedup = (self._gained + assumed) / spent
        self.over_plain = (self._tokens + assumed) / spent
        is_on_trial = 0 < self._rounds < _TRIAL_ROUNDS and self._lost_steps < _TRIAL_LOSS
        return self.speedup > 1 or is_on_trial

    def note_drafted(
        self, tokens: float, baseline: float, outcome: RoundOutcome, step: float
    ) -> None:
        """Takes the tokens for each request, the other sources' speedup, and a step's seconds."""
        drafting, verifying = outcome.draft_seconds / step, outcome.verify_seconds / step
        gained = tokens / baseline
        lost = drafting + verifying - gained
        self._rounds += 1
        self._lost_steps += lost
        self._tokens = self._tokens * _DECAY + tokens
        self._gained = self._gained * _DECAY + gained
        self._spent = self._spent * _DECAY + drafting + verifying
        self._prior_weight = max(self._prior_weight * _DECAY, 1)
        share = _DRAFT_COST_SMOOTHING if self.draft_cost else 1
        self.draft_cost += (drafting - self.draft_cost) * share
        self.prefill_discount *= _PREFILL_DECAY
        self._note_loss(lost * step, step)

    def note_prefill(self, tokens: int, seconds: float, step: float) -> None:
        self.prefill_seconds_per_token, self.prefill_discount = seconds / tokens, 1.0
        self._note_loss(seconds, step)

    def note_unused(self, seconds: float, slowdown: float, step: float) -> None:
        """Takes a round without the drafter, and the factor by which the target's times moved."""
        decay = _DECAY if self.speedup <= 1 else _UNUSED_DECAY
        self._tokens *= decay
        self._gained *= decay
        self._spent *= decay
        # A prefill or a long copy is not time in which the drafter could have shown its worth.
        self._busy_seconds -= min(seconds, step)
        self._seconds -= seconds
        self._slowdown *= slowdown

    def note_idle(self, seconds: float) -> None:
        self._seconds -= seconds if self.speedup < 1 else 0

    def _note_loss(self, seconds: float, step: float) -> None:
        self._lost_seconds = max(self._lost_seconds + seconds, 0)
        self._busy_seconds = max(self._lost_seconds / EXPLORATION, MIN_BACKOFF_ROUNDS * step)
        self._seconds, self._slowdown = _MAX_BACKOFF_SECONDS, 1.0
