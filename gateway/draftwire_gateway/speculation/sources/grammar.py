"""Steers a growing tree by the request's grammar: past forbidden tokens, through forced ones."""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from llguidance import LLMatcher

from draftwire.lookup import common_length

# This runs on the event loop, so a grammar that takes so much CPU time in a round steers no more.
_MAX_SECONDS = 0.02


class Allowed(NamedTuple):
    token_ids: Collection[int]
    is_forced: bool = False


class GrammarGuide:
    """It checks single tokens, which is far cheaper than the masks that decide the answer."""

    def __init__(self, grammar: LLMatcher) -> None:
        self._matcher: LLMatcher | None = grammar.deep_copy()
        self._path: Sequence[int] = ()  # The matcher has consumed these past the answer's end.
        self._seconds = 0.0

    def advance(self, token_ids: Sequence[int]) -> None:
        self._move_to(token_ids)
        self._path, self._seconds = (), 0.0

    def allowed(self, path: Sequence[int], candidates: Collection[int]) -> Allowed:
        """The token that must follow `path`, or else those of the candidates that may."""
        started, allowed = time.thread_time(), Allowed(candidates)
        if matcher := self._move_to(path):
            if forced := matcher.compute_ff_tokens()[:1]:
                allowed = Allowed(forced, is_forced=True)
            else:
                allowed = Allowed([each for each in candidates if matcher.validate_tokens([each])])
        self._seconds += time.thread_time() - started
        if self._seconds > _MAX_SECONDS:
            self._matcher = None
        return allowed

    def _move_to(self, path: Sequence[int]) -> LLMatcher | None:
        if matcher := self._matcher:
            shared = common_length(self._path, path)
            if shared < len(self._path):
                matcher.rollback(len(self._path) - shared)
            matcher.consume_tokens(list(path[shared:]))
            # Some grammars cannot be rolled back, and a draft may pass the parser's limits.
            self._matcher, self._path = None if matcher.is_error() else matcher, path
        return self._matcher
