"""Grows one sequence's tree best first, from every source and from the drafter's tree."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llguidance import LLTokenizer

from draftwire.lookup import LONGEST_MATCH, as_text, round_length
from draftwire.tree import NO_TREE, TokenTree
from draftwire.v1 import common_pb2
from draftwire_gateway.request import Request
from draftwire_gateway.speculation.sources.acceptance import (
    AcceptanceModel,
    Estimate,
    given_allowed,
)
from draftwire_gateway.speculation.sources.copies import CopySource
from draftwire_gateway.speculation.sources.corpus import PROMPT_TOKENS, Corpus
from draftwire_gateway.speculation.sources.evidence import (
    FROM_PREDICTION,
    Evidence,
    Match,
    TokenSource,
)
from draftwire_gateway.speculation.sources.grammar import GrammarGuide
from draftwire_gateway.speculation.sources.prediction import PredictionSource
from draftwire_gateway.speculation.sources.recycling import RecycledLogits

# Below a node that continues a match this long, a new search seldom finds a better one.
_SURE_LENGTH = 6


class SharedSources(NamedTuple):
    """What sequences learn from one another. All is scoped but `acceptance`, which has no text."""

    corpus: Corpus
    recycled: RecycledLogits
    acceptance: AcceptanceModel


@dataclass(slots=True)
class _Node:
    path: tuple[int, ...]  # It starts below the root.
    tail: str  # These are the last tokens up to this one.
    matches: list[Match]
    evidence: dict[int, list[Evidence]]  # The keys are the candidate children's tokens.
    children: dict[int, "_Node"] = field(default_factory=dict)
    estimate: Estimate | None = None  # The latest is kept, to learn from.


class Proposer:
    def __init__(
        self,
        request: Request,
        memory: SharedSources,
        scope: bytes,
        vocabulary: LLTokenizer | None = None,
    ) -> None:
        self._memory, self.scope, self.prompt = memory, scope, request.prompt
        prompt = as_text(request.prompt)
        self._own = CopySource(TokenSource.LOOKUP, TokenSource.LOOKUP_RESUMED, prompt)
        self._copies = [self._own]
        if request.prediction:
            predicted = as_text(request.prediction)
            self._copies.append(PredictionSource(prompt[-LONGEST_MATCH:], predicted, vocabulary))
        self._answer_id = memory.corpus.open(scope, prompt[-PROMPT_TOKENS:])
        self._guide = GrammarGuide(request.grammar) if request.grammar else None
        self._stop_token_ids = request.stop_token_ids
        self._root: _Node | None = None

    def advance(self, tokens: Sequence[int]) -> None:
        """Takes the whole sequence, and learns from its new tokens which guesses were right."""
        if not (token_ids := tokens[len(self._own.text) :]):
            return
        node, self._root = self._root, None
        for token in token_ids:
            if not (node and node.estimate):
                break
            self._memory.acceptance.learn(node.estimate, token)
            node = node.children.get(token)
        if self._guide:
            self._guide.advance(token_ids)
        new = as_text(token_ids)
        for each in self._copies:
            each.advance(new)
        self._own.text += new
        self._memory.corpus.extend(self._answer_id, new)

    def grow(self, nodes: int, min_prob: float, draft: TokenTree = NO_TREE) -> TokenTree:
        """Lists the likeliest nodes first. Growing again in the same round repeats no search."""
        node = self._root = self._root or self._search((), self._own.text[-LONGEST_MATCH:], [])
        drafted, draft_node = _children_in(draft), 0
        token_ids: list[int] = []
        parents: list[int] = []
        probs: list[float] = []
        # An entry is minus the prob, the parent's number, the token, and the parent in both trees.
        frontier: list[tuple[float, int, int, _Node, int]] = []
        prob = 1.0
        while len(token_ids) < nodes:
            shares = {token: share for token, (share, _) in drafted[draft_node].items()}
            node.estimate = self._estimate(node, shares)
            for token, share in node.estimate.probs.items():
                # A stop token comes as the bonus token, and nothing after it counts.
                if prob * share > min_prob and token not in self._stop_token_ids:
                    entry = -prob * share, len(token_ids), token, node, draft_node
                    heapq.heappush(frontier, entry)
            if not frontier:
                break
            minus_prob, parent, token, above, draft_parent = heapq.heappop(frontier)
            prob, node = -minus_prob, self._child(above, token)
            _, draft_node = drafted[draft_parent].get(token, (0, -1))
            token_ids.append(token)
            parents.append(parent)
            probs.append(prob)
        return TokenTree(tuple(token_ids), tuple(parents), tuple(probs))

    def predicted(self, tree: TokenTree) -> tuple[int, ...]:
        """Returns the nodes of this round's tree that the request's prediction proposed."""
        if len(self._copies) == 1 or not self._root:
            return ()
        nodes, found = [self._root], []
        for token, parent in zip(tree.token_ids, tree.parents, strict=True):
            if any(each[0] in FROM_PREDICTION for each in nodes[parent].evidence.get(token, ())):
                found.append(len(nodes))
            nodes.append(self._child(nodes[parent], token))
        return tuple(found)

    def recycle(self, tree: TokenTree, top_logits: Iterable[common_pb2.TopLogits]) -> None:
        """Takes the target's logits at the root and at each node, before the next `advance`."""
        tails = [self._own.text[-2:]]
        for token, parent in zip(tree.token_ids, tree.parents, strict=True):
            tails.append(tails[parent][-1:] + chr(token))
        # This goes in reverse, so that the likeliest node wins where two end alike.
        for tail, top in reversed(list(zip(tails, top_logits, strict=False))):
            self._memory.recycled.note(self.scope, tail, top)

    def _estimate(self, node: _Node, drafted: dict[int, float]) -> Estimate:
        evidence = node.evidence
        if self._guide:
            allowed, is_forced = self._guide.allowed(node.path, evidence.keys() | drafted.keys())
            if is_forced:
                return Estimate(dict.fromkeys(allowed, 1.0), {})
            evidence = {token: each for token, each in evidence.items() if token in allowed}
            drafted = given_allowed(drafted, allowed)
        return self._memory.acceptance.estimate(evidence, drafted)

    def _child(self, parent: _Node, token: int) -> _Node:
        if token not in parent.children:
            new = chr(token)
            continued = [
                Match(source, text, position + 1, length + 1)
                for source, text, position, length in parent.matches
                if text[position] == new and position + 1 < len(text)
            ]
            tail = parent.tail[1 - LONGEST_MATCH :] + new
            parent.children[token] = self._search((*parent.path, token), tail, continued)
        return parent.children[token]

    def _search(self, path: tuple[int, ...], tail: str, continued: list[Match]) -> _Node:
        """`continued` is the parent's matches that go through this node."""
        if continued and max(each.length for each in continued) >= _SURE_LENGTH:
            matches = continued
        else:
            matches = self._memory.corpus.matches(self.scope, tail, self._answer_id)
            for each in self._copies:
                matches += each.matches(tail, is_root=not path)
        evidence: defaultdict[int, list[Evidence]] = defaultdict(list)
        for source, text, position, length in matches:
            evidence[ord(text[position])].append((source, round_length(length)))
        for token, recycled in self._memory.recycled.followers(self.scope, tail):
            evidence[token].append(recycled)
        return _Node(path, tail, matches, evidence)


def _children_in(tree: TokenTree) -> defaultdict[int, dict[int, tuple[float, int]]]:
    """For each node, each child's token, its probability given the node, and its number."""
    children: defaultdict[int, dict[int, tuple[float, int]]] = defaultdict(dict)
    nodes = zip(tree.parents, tree.token_ids, tree.shares(), strict=True)
    for node, (parent, token, share) in enumerate(nodes, start=1):
        children[parent].setdefault(token, (share, node))
    return children
