"""Finds what an answer may be copying, from its own sequence or from a prediction."""

from draftwire.lookup import common_length, find_matches, match_length
from draftwire_gateway.speculation.sources.evidence import Match, TokenSource

_MATCHES = 4
# A match this long is taken for a copy, whose place is worth remembering.
_COPY_LENGTH = 6
# After an edit, a copy is looked for among this many tokens from where it left off.
_RESUME_TOKENS = 48


class CopySource:
    def __init__(
        self, source: TokenSource, resumed: TokenSource, text: str = "", start: int = -1
    ) -> None:
        """`start` is where the answer is expected to begin in `text`, if that is known."""
        self._source, self._resumed = source, resumed
        self.text, self._left_off = text, start
        self._best: Match | None = None  # It matches the sequence's last tokens.

    def advance(self, new: str) -> None:
        """Follows the best match through the sequence's new tokens."""
        if best := self._best:
            copied = common_length(new, self.text[best.position : best.position + len(new)])
            if best.length + copied >= _COPY_LENGTH:
                self._left_off = best.position + copied
        self._best = None

    def matches(self, tail: str, *, is_root: bool) -> list[Match]:
        text, found = self.text, find_matches(self.text, tail, _MATCHES)
        matches = [
            Match(TokenSource.RUNNER_UP if rank else self._source, text, position, length)
            for rank, (length, position) in enumerate(found)
        ]
        if matches and (resumed := self._resume(tail)):
            others = [each for each in matches if each.position != resumed.position]
            if resumed.length < matches[0].length:
                matches = [*others, resumed]
            else:  # Of equal matches, the one in the copy's place is the best.
                source = self._source if resumed.length >= _COPY_LENGTH else self._resumed
                runners_up = (each._replace(source=TokenSource.RUNNER_UP) for each in others)
                matches = [resumed._replace(source=source), *runners_up]
        if is_root and matches:
            self._best = matches[0]
        return matches

    def _resume(self, tail: str) -> Match | None:
        if self._left_off < 0:
            return None
        text, end = self.text, min(self._left_off + _RESUME_TOKENS, len(self.text) - 1)
        for length in range(min(len(tail), 3), 0, -1):
            if (found := text.find(tail[-length:], max(self._left_off - length, 0), end)) >= 0:
                position = found + length
                return Match(self._resumed, text, position, match_length(text, position, tail))
        return None
