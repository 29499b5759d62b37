"""Turns the target's tokens into the draft's, and the draft's trees into the target's."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import torch
from llguidance import LLTokenizer
from torch import Tensor
from transformers import TokenizersBackend

from draftwire.lookup import common_length
from draftwire.tree import TokenTree
from draftwire_draft.translation.markup import ChatMarkup

# New text can change how this many of the last tokens are cut.
_UNSETTLED_TOKENS = 3
# The probability that a branch's last token is whole, and not the start of a longer one.
_WHOLE_PROB = 0.9


class Translator:
    def __init__(self, target: TokenizersBackend, draft: TokenizersBackend, logits: int) -> None:
        """`logits` is the width of the draft model's logits."""
        self._target, self._draft = _by_bytes(target), _by_bytes(draft)
        self._markup = ChatMarkup(target, draft)
        self._target_bytes = _each_token(self._target, self._target.vocab_size)
        self._draft_bytes = _each_token(self._draft, logits)
        by_text = sorted(range(logits), key=self._draft_bytes.__getitem__)
        self._sorted_ids = torch.tensor(by_text)
        self._sorted_bytes = [self._draft_bytes[each] for each in by_text]
        # This lists each target id's draft token, or `logits` if it has none, and then the other
        # draft tokens.
        ids = {text: token for token, text in enumerate(self._draft_bytes) if text}
        shared = [ids.pop(text, logits) for text in self._target_bytes]
        self.by_target_id = torch.tensor([*shared, *ids.values()])

    def prompt(self, token_ids: Sequence[int]) -> list[int]:
        return self._draft.tokenize_bytes(self._markup.rewrite(self._text_of(token_ids)))

    def append(self, draft_ids: list[int], token_ids: Sequence[int]) -> int:
        """Adds the target's tokens to the draft's. Returns how many of those are as they were."""
        start = max(len(draft_ids) - _UNSETTLED_TOKENS, 0)
        least = max(start - 3, 0)  # A character has up to three continuation bytes.
        while start > least and b"\x80" <= self._draft.decode_bytes([draft_ids[start]]) < b"\xc0":
            start -= 1
        old = draft_ids[start:]
        new = self._draft.tokenize_bytes(self._draft.decode_bytes(old) + self._text_of(token_ids))
        draft_ids[start:] = new
        return start + common_length(old, new)

    def completions(self, draft_token: int) -> Tensor:
        """The draft's tokens whose text starts with this one's, itself included."""
        text = self._draft_bytes[draft_token]
        first, end = (bisect_left(self._sorted_bytes, each) for each in (text, text + b"\xff"))
        return self._sorted_ids[first:end]

    def branch(self, path: Sequence[int], healed: int | None, root: int) -> list[int] | None:
        """The target's tokens after its `root`, or None if the target would not write that text.

        The path starts in place of the `healed` token, whose text the target has already written.
        """
        pieces = [self._draft_bytes[each] for each in path]
        if self._draft.is_special_token(path[-1]) and path[-1] != healed:
            # This is nearly always the end of the answer, which the bonus token gives anyway.
            return None
        text = b"".join(pieces)[0 if healed is None else len(self._draft_bytes[healed]) :]
        before = self._text_of([root])
        if self._target.tokenize_bytes(before) != [root]:
            return self._target_tokens(text)
        first, *rest = self._target_tokens(before + text)
        return rest if first == root else None

    def tree(self, tree: TokenTree, healed: int | None, root: int) -> TokenTree:
        """Branches that differ in the draft's tokens may share the target's, and the reverse."""
        paths: list[tuple[int, ...]] = [()]
        ends = [1.0, *tree.probs]  # The probability that the text leaves the tree at each node.
        for token, parent, prob in zip(tree.token_ids, tree.parents, tree.probs, strict=True):
            paths.append((*paths[parent], token))
            ends[parent] -= prob
        probs: defaultdict[tuple[int, ...], float] = defaultdict(float)
        for path, prob in zip(paths[1:], ends[1:], strict=True):
            branch = tuple(self.branch(path, healed, root) or ())
            for length in range(1, len(branch) + 1):
                probs[branch[:length]] += max(prob, 0) * (1 if branch[length:] else _WHOLE_PROB)
        return TokenTree.likeliest(probs)

    def _target_tokens(self, text: bytes) -> list[int]:
        # GPT-2's pre-tokenizer joins line ends at the end of a text, but not before a word.
        if text.endswith(b"\n"):
            *token_ids, last = self._target.tokenize_bytes(text + b"a")
            if self._text_of([last]) == b"a":
                return token_ids
        return self._target.tokenize_bytes(text)

    def _text_of(self, token_ids: Sequence[int]) -> bytes:
        known = self._target_bytes  # A model's embedding may be padded past its tokenizer.
        return b"".join([known[each] for each in token_ids if each < len(known)])


def _by_bytes(tokenizer: TokenizersBackend) -> LLTokenizer:
    """Copies a tokenizer so that it takes part of a character, and adds no leading space."""
    return LLTokenizer(tokenizer.backend_tokenizer.to_str(), slices=[])


def _each_token(tokenizer: LLTokenizer, count: int) -> list[bytes]:
    size = tokenizer.vocab_size
    return [tokenizer.decode_bytes([each]) if each < size else b"" for each in range(count)]
