"""A request's `prediction`, kept in the tokens that the model writes it in."""

import re

from llguidance import LLTokenizer

from draftwire.lookup import as_text, common_length
from draftwire_gateway.speculation.sources.copies import CopySource
from draftwire_gateway.speculation.sources.evidence import TokenSource

# A round stops at the first token that differs, so few come after it.
_MAX_RETOKENIZED = 8


class PredictionSource(CopySource):
    """A model may write the predicted text in other tokens than its tokenizer gives that text."""

    def __init__(self, lead: str, text: str, vocabulary: LLTokenizer | None) -> None:
        """`lead` is the prompt's end, so that the answer's start is a long match like any other."""
        super().__init__(
            TokenSource.PREDICTION, TokenSource.PREDICTION_RESUMED, lead + text, len(lead)
        )
        self._vocabulary = vocabulary

    def advance(self, new: str) -> None:
        if (best := self._best) and self._vocabulary:
            copied = common_length(new, self.text[best.position : best.position + len(new)])
            if 0 < len(new) - copied <= _MAX_RETOKENIZED:
                self._retokenize(new[copied:], best.position + copied, self._vocabulary)
        super().advance(new)

    def _retokenize(self, written: str, start: int, vocabulary: LLTokenizer) -> None:
        """If those tokens spell the text at `start`, they replace the tokens there."""

        def spelling(tokens: str) -> bytes:
            return vocabulary.decode_bytes(list(map(ord, tokens)))

        text, answered, end = self.text, spelling(written), start
        while end < len(text) and len(spelling(text[start:end])) < len(answered):
            end += 1
        if not (answered and (predicted := spelling(text[start:end])).startswith(answered)):
            return
        old = text[start:end]
        new = written + as_text(vocabulary.tokenize_bytes(predicted[len(answered) :]))
        following = _character_class(spelling(text[end : end + 1]))

        # Pre-tokenizers cut by the kind of the next character, so later places are likely alike.
        def recut(found: re.Match[str]) -> str:
            return new if _character_class(spelling(found[1])) == following else old

        self.text = text[:start] + re.sub(f"(?s){re.escape(old)}(?=(.?))", recut, text[start:])


def _character_class(text: bytes) -> tuple[bool, ...]:
    first = text[:1]
    return first.isdigit(), first.isalpha(), first.isspace()
