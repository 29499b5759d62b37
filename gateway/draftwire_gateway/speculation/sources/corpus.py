"""Recent answers, running ones too, to draft from as in suffix decoding (Oliaro et al., 2024)."""

import itertools
from dataclasses import dataclass

import numpy as np

from draftwire.lookup import match_length
from draftwire_gateway.speculation.sources.evidence import Match, TokenSource

MAX_TOKENS = 1 << 19
_NGRAM_LENGTHS = (12, 4, 2)
# An answer is stored after this much of its prompt, so that its first tokens can be found.
PROMPT_TOKENS = _NGRAM_LENGTHS[0]
_SLOTS = 4 * MAX_TOKENS
# An answer's Python objects count as this many tokens, so that many short ones are bounded too.
_ANSWER_OVERHEAD = 64


@dataclass(slots=True)
class _Answer:
    scope: bytes
    text: str


class Corpus:
    """An answer is found only from its own scope, since a hit shows in a response's timing.

    The index is a hash table in which a later n-gram overwrites an earlier one, so its size is
    fixed. Every hit is checked against its answer.
    """

    def __init__(self) -> None:
        self._answers: dict[int, _Answer] = {}  # The oldest is first.
        self._ids, self._tokens = itertools.count(1), 0
        # A slot holds an answer's id times MAX_TOKENS, plus the position after the n-gram.
        self._slots = np.zeros(_SLOTS, np.int64).data

    def open(self, scope: bytes, prompt_end: str) -> int:
        """Returns the new answer's id."""
        self._answers[answer_id := next(self._ids)] = _Answer(scope, prompt_end)
        self._charge(len(prompt_end) + _ANSWER_OVERHEAD)
        return answer_id

    def extend(self, answer_id: int, new: str) -> None:
        if not (answer := self._answers.get(answer_id)):
            return
        start, scope, slots = len(answer.text), answer.scope, self._slots
        answer.text = text = answer.text + new
        for length in _NGRAM_LENGTHS:
            for end in range(max(start, length), min(len(text), MAX_TOKENS)):
                slots[hash((scope, text[end - length : end])) % _SLOTS] = (
                    answer_id * MAX_TOKENS + end
                )
        self._charge(len(new))

    def matches(self, scope: bytes, tail: str, own_id: int) -> list[Match]:
        """Returns the best match, if any. A sequence finds its own answer by prompt lookup."""
        for length in _NGRAM_LENGTHS:
            answer_id, end = divmod(self._slots[hash((scope, tail[-length:])) % _SLOTS], MAX_TOKENS)
            answer = self._answers.get(answer_id)
            if answer and answer.scope == scope and answer_id != own_id:
                matched = match_length(answer.text, end, tail)
                if matched >= length:
                    return [Match(TokenSource.CORPUS, answer.text, end, matched)]
        return []

    def _charge(self, tokens: int) -> None:
        self._tokens += tokens
        while self._tokens > MAX_TOKENS:
            oldest = self._answers.pop(next(iter(self._answers)))
            self._tokens -= len(oldest.text) + _ANSWER_OVERHEAD
