"""Closes a thought at its budget, by masking all but the closing marker's next token.

A node's mask depends only on the tokens before it, so the text is the same under any drafter and
after any restart.
"""

from collections.abc import Sequence
from typing import NamedTuple

from draftwire_gateway.batch import Proposal
from draftwire_gateway.request import Request, Thought
from draftwire_gateway.served_model import ServedModel


class _State(NamedTuple):
    """Where the thought stands after some tokens of the answer, as the parser will find it."""

    is_open: bool
    is_over: bool = False  # The answer's first word has come, so no thought can open.
    length: int = 0
    tail: str = ""  # It may be the start of a marker.
    closing: int = 0  # Tokens of the closing marker that have been forced.


class ThinkingBudget:
    """One sequence's. It sends no mask until the budget is near, since masks slow a step."""

    def __init__(self, request: Request, model: ServedModel) -> None:
        assert request.parsing
        assert request.thinking_token_budget is not None
        self._format, self._codec = request.parsing.reasoning, model.codec
        self._vocab_size, self._prompt_length = model.info.vocab_size, len(request.prompt)
        skipped = model.codec.special_tokens.keys() if request.skip_special_tokens else set[int]()
        self._unseen = skipped - request.parsing.marker_tokens.keys()
        self._open, self._close = (
            [model.marker_tokens[marker]]
            if marker in model.marker_tokens
            else model.codec.encode(marker, add_special_tokens=False)
            for marker in (self._format.open, self._format.close)
        )
        self._free_tokens = request.thinking_token_budget - len(self._close)
        self._state = _State(is_open=request.parsing.thought is Thought.OPEN)

    def apply(self, proposal: Proposal) -> Proposal:
        sequence, tree = proposal.sequence, proposal.tree
        for token in sequence.tokens[self._prompt_length + self._state.length : sequence.length]:
            self._state = self._after(self._state, token)
        if self._state.is_over:
            return proposal
        if (steps := self._free_tokens - self._state.length - len(tree)) > 0:
            return proposal._replace(max_steps=min(proposal.max_steps, steps))
        states = [self._state]
        for token, parent in zip(tree.token_ids, tree.parents, strict=True):
            states.append(self._after(states[parent], token))
        masks: Sequence[bytes] = list(
            map(self._mask, states, proposal.masks or [b""] * len(states))
        )
        return proposal._replace(masks=masks if any(masks) else (), max_steps=1)

    def _after(self, state: _State, token: int) -> _State:
        if state.is_over:
            return state._replace(length=state.length + 1)
        is_forced = state.length >= self._free_tokens and token == self._close[state.closing]
        closing = (state.closing + 1) % len(self._close) if state.is_open and is_forced else 0
        piece = b"" if token in self._unseen else self._codec.token_bytes(token)
        text, is_open = state.tail + piece.decode(errors="replace"), state.is_open
        while True:
            marker = self._format.close if is_open else self._format.open
            if not (is_open or self._format.framing):
                text = text.lstrip()
                if not marker.startswith(text[: len(marker)]):
                    return _State(False, is_over=True, length=state.length + 1)
            if marker not in text:
                return _State(is_open, False, state.length + 1, text[-len(marker) :], closing)
            text, is_open, closing = text.partition(marker)[2], not is_open, 0

    def _mask(self, state: _State, grammar: bytes) -> bytes:
        """The grammar has the last word: it allows no marker within a character, for one."""
        if state.is_over or state.length < self._free_tokens:
            return grammar
        allowed = int.from_bytes(grammar, "little") if grammar else (1 << self._vocab_size) - 1
        if state.is_open:
            allowed &= 1 << self._close[state.closing]
        elif len(self._open) == 1:  # A marker of several tokens may open one, which closes at once.
            allowed &= ~(1 << self._open[0])
        else:
            return grammar
        return allowed.to_bytes(-(-self._vocab_size // 8), "little") if allowed else grammar
