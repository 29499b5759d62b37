"""One sequence's place in its grammar, and the masks for a tree that grows from there."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from llguidance import LLMatcher

from draftwire.tree import MAX_DRAFT_NODES, TokenTree, nodes_in
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.served_model import ServedModel

# Below this, a node is so seldom reached that the tokens forced after it do not repay their rows.
_MIN_PROB_TO_EXTEND = 0.1
_MAX_ERROR_LENGTH = 300
_PLAIN_WORDS = {
    "<non-verbose/>": "",
    "NoExtensionBias": "no text can match it",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Use anyOf.",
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
        self._may_extend = True  # Until a draft fails: some grammars cannot be rolled back.

    @property
    def length(self) -> int:
        return len(self._answer)

    def mask(
        self,
        new_token_ids: Sequence[int],
        tree: TokenTree,
        predicted: tuple[int, ...] = (),
        max_nodes: int = 0,
        max_depth: int = 0,
    ) -> MaskedTree:
        """Moves on by the tokens that were emitted, and masks `tree`. Raises InvalidRequest.

        The tokens that the grammar forces join the tree, within `max_nodes` and `max_depth`.
        """
        matcher = self._matcher = self._matcher or self._grammar.deep_copy()
        self._answer += new_token_ids
        matcher.consume_tokens(list(new_token_ids))
        masked = self._masked(matcher, tree, predicted)
        extends = max_nodes and self._may_extend and not (tree.draws or matcher.is_error())
        if extends:
            masked = self._extended(matcher, masked, min(max_nodes, MAX_DRAFT_NODES), max_depth)
        if matcher.is_error() and (tree or extends):
            # A draft token may be what passed the parser's limits, and must not fail the request.
            answer, self._answer, self._matcher = self._answer, [], None
            self._may_extend = False
            return self.mask(answer, TokenTree())
        if matcher.is_error():
            raise InvalidRequest(describe_error(matcher))
        return masked

    def _masked(
        self, matcher: LLMatcher, tree: TokenTree, predicted: tuple[int, ...]
    ) -> MaskedTree:
        masks = self._masks_below(matcher, tree, 0)
        if tree.draws:  # A forbidden draw has to be tried and rejected, or the sample is biased.
            every = [masks.get(node, b"") for node in range(1 + len(tree))]
            return MaskedTree(tree, every, predicted)
        nodes = sorted(masks)
        predicted = tuple(new for new, old in enumerate(nodes) if old in predicted)
        return MaskedTree(tree.keeping(nodes[1:]), [masks[node] for node in nodes], predicted)

    def _extended(
        self, matcher: LLMatcher, masked: MaskedTree, max_nodes: int, max_depth: int
    ) -> MaskedTree:
        """Adds a chain of forced tokens under each likely leaf, the likeliest first.

        Forbidden nodes are gone, so a node with a forced token has that child or none.
        """
        tree, masks = masked.tree, masked.masks[:]
        token_ids, parents, probs = list(tree.token_ids), list(tree.parents), [1.0]
        for parent, prob in zip(tree.parents, tree.probs, strict=True):
            probs.append(prob if self._forced(masks[parent]) is None else probs[parent])
        ancestors = tree.ancestor_masks()
        leaves = [node for node in range(len(masks)) if node not in parents]
        for leaf in sorted(leaves, key=lambda node: -probs[node]):
            if probs[leaf] < _MIN_PROB_TO_EXTEND or self._forced(masks[leaf]) is None:
                continue
            path = [token_ids[node - 1] for node in nodes_in(ancestors[leaf])[1:]]
            matcher.consume_tokens(path)
            node, depth = leaf, len(path)
            while len(token_ids) < max_nodes and depth < max_depth:
                if (token := self._forced(masks[node])) is None or not matcher.consume_token(token):
                    break
                token_ids.append(token)
                parents.append(node)
                probs.append(probs[leaf])
                masks.append(matcher.compute_bitmask()[: self._mask_bytes])
                node, depth = len(token_ids), depth + 1
            matcher.rollback(depth)
        tree = TokenTree(tuple(token_ids), tuple(parents), tuple(probs[1:]))
        return MaskedTree(tree, masks, masked.predicted)

    def _forced(self, mask: bytes) -> int | None:
        """Where llguidance has fast-forward tokens, its mask allows only the first of them."""
        allowed = int.from_bytes(mask, "little")
        token = allowed.bit_length() - 1
        return token if allowed.bit_count() == 1 and token not in self._eos_token_ids else None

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
        error = error.replace(internal, plain)
    cause = " ".join(re.sub(r"^at \d+\(\d+\): ", "", error).split())
    return f"cannot follow the schema or regex: {cause[:_MAX_ERROR_LENGTH]}"
