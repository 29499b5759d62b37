"""What the target's passes and the drafter's answers take, link included."""

import numpy as np

from draftwire.v1 import target_pb2
from draftwire_gateway.policy.cost_curve import CostCurve

# First guesses, which the first few rounds replace.
_HOP_SECONDS = 0.0005
_DRAFT_PASSES = 3
_SMOOTHING = 0.1
# A pass's time varies a little. A tree takes any number of passes.
_VERIFY_NOISE, _DRAFT_NOISE = 0.08, 0.4


class Timings:
    def __init__(self, target: target_pb2.TargetServiceInfoResponse) -> None:
        self._max_rows, self._cheap_rows = target.max_pass_rows, max(target.cheap_rows, 1)
        self.verify = self._curve(target.step_seconds, _VERIFY_NOISE)  # By rows.
        self.verified_seconds = 0.0
        self.meet_drafter(0.0)

    def meet_drafter(self, step_seconds: float) -> None:
        self.draft = self._curve(step_seconds * _DRAFT_PASSES, _DRAFT_NOISE)  # By requests.
        self.seconds_per_unread_token = step_seconds / self._cheap_rows
        # The share of drafting that rounds wait for. Overlap hides the rest.
        self.exposure = 1.0

    def seconds_to_catch_up(self, unread_tokens: int, missing_features: int = 0) -> float:
        """The drafter's reading, and the target's passes over the tokens that lack features."""
        seconds = unread_tokens * self.seconds_per_unread_token
        if rows := min(missing_features, self._max_rows):
            seconds += self.verify.expected(rows) * missing_features / rows
        return seconds

    def note_verify(self, rows: int, seconds: float) -> None:
        self.verify.note(rows, seconds)
        self.verified_seconds += max(seconds, 0)

    def note_draft(self, requests: int, unread_tokens: int, seconds: float) -> None:
        """A hop that had tokens to catch up on tells what those cost, and not what trees do."""
        if unread_tokens:
            drafting = self.draft.expected(requests) if requests else 0
            measured = max(seconds - drafting, 0) / unread_tokens
            self.seconds_per_unread_token = (self.seconds_per_unread_token + measured) / 2
        elif requests:
            self.draft.note(requests, seconds)

    def note_wait(self, requests: int, seconds: float | None) -> None:
        """Takes how long a round waited for its trees, or None if it was without overlap."""
        share = 1 if seconds is None else min(seconds / self.draft.expected(requests), 1)
        self.exposure += _SMOOTHING * (share - self.exposure)

    def _curve(self, step_seconds: float, noise: float) -> CostCurve:
        return CostCurve(
            self._max_rows,
            lambda rows: _HOP_SECONDS + step_seconds * np.hypot(1, rows / self._cheap_rows),
            noise,
        )
