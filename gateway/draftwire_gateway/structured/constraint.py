"""One sequence's place in its grammar, and the masks for a tree that grows from there."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from llguidance import LLMatcher

from draftwire.tree import TokenTree
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.served_model import ServedModel

_MAX_ERROR_LENGTH = 300
# llguidance's errors are reworded where they do not name the keyword at fault.
_PLAIN_WORDS = {
    r"^at \d+\(\d+\): |<non-verbose/>": "",
    "NoExtensionBias": "no text can match it",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Use anyOf.",
    "(?<=JSON schema: )(?=regex parse error|lookarounds)": "`pattern` is not supported: ",
    "Failed to generate regex for \\w+ range": "`minimum` or `maximum` is too large",
    "Schema intersection stack level exceeded": "`allOf` or a `$ref` with siblings is recursive",
    "(?=Pointer '|Resource ')": "`$ref` cannot be followed: ",
    "Unsatisfiable schema: Regex is empty.*": (
        "no string fits its `pattern`, `format`, `enum`, `minLength` and `maxLength` together"
    ),
    "Unsatisfiable schema: anyOf is empty": "an `enum`, `anyOf` or `type` allows no value",
    "Unsatisfiable schema: required property (.*) is unsatisfiable": (
        r"`required` has \1, for which `properties` or `additionalProperties` allows no value"
    ),
    "Unsatisfiable schema: ": "",
}


class MaskedTree(NamedTuple):
    tree: TokenTree
    masks: list[bytes]  # For the root and each node.
    predicted: tuple[int, ...]  # As in a Proposal, by the nodes' new numbers.


class Constraint:
    """Used by one thread at a time, off the event loop."""

    def __init__(self, grammar: LLMatcher, model: ServedModel) -> None:
        self._grammar = grammar
        self._mask_bytes = -(-model.info.vocab_size // 8)
        self._eos_token_ids = model.eos_token_ids
        self._matcher: LLMatcher | None = None
        self._answer: list[int] = []

    @property
    def length(self) -> int:
        return len(self._answer)

    def mask(
        self, new_token_ids: Sequence[int], tree: TokenTree, predicted: tuple[int, ...] = ()
    ) -> MaskedTree:
        """Moves on by the tokens that were emitted, and masks `tree`. Raises InvalidRequest."""
        matcher = self._matcher = self._matcher or self._grammar.deep_copy()
        self._answer += new_token_ids
        matcher.consume_tokens(list(new_token_ids))
        masks = self._masks_below(matcher, tree, 0)
        if matcher.is_error() and tree:
            # A draft token may be what passed the parser's limits, and must not fail the request.
            answer, self._answer, self._matcher = self._answer, [], None
            return self.mask(answer, TokenTree())
        if matcher.is_error():
            raise InvalidRequest(describe_error(matcher))
        if tree.draws:  # A forbidden draw has to be tried and rejected, or the sample is biased.
            every = [masks.get(node, b"") for node in range(1 + len(tree))]
            return MaskedTree(tree, every, predicted)
        nodes = sorted(masks)
        predicted = tuple(new for new, old in enumerate(nodes) if old in predicted)
        return MaskedTree(tree.keeping(nodes[1:]), [masks[node] for node in nodes], predicted)

    def _masks_below(self, matcher: LLMatcher, tree: TokenTree, node: int) -> dict[int, bytes]:
        """For `node`, where the matcher stands, and the nodes that the grammar allows under it."""
        mask = matcher.compute_bitmask()[: self._mask_bytes]
        masks = {node: mask}
        for child, (token, parent) in enumerate(zip(tree.token_ids, tree.parents, strict=True), 1):
            is_allowed = parent == node and mask[token // 8] >> token % 8 & 1
            if is_allowed and token not in self._eos_token_ids and matcher.consume_token(token):
                masks |= self._masks_below(matcher, tree, child)
                matcher.rollback(1)
        return masks


def describe_error(matcher: LLMatcher) -> str:
    # Less the place in our own wrapping of it, and the listing or backtrace that follows.
    error = re.split(r"\n +\d+ \||<backtrace>", matcher.get_error())[0]
    for internal, plain in _PLAIN_WORDS.items():
        error = re.sub(internal, plain, error, flags=re.DOTALL)
    cause = " ".join(error.split())
    return f"cannot follow the schema or regex: {cause[:_MAX_ERROR_LENGTH]}"
