"""Token trees: what a drafter proposes and a target verifies."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from draftwire.v1 import common_pb2

# With the root, a node's ancestors fit the bits of a non-negative int64.
MAX_DRAFT_NODES = 62
MAX_DRAW_TOKENS = 32


class Draw(NamedTuple):
    """The distribution that a node's children were drawn from. They are its first tokens."""

    node: int
    token_ids: tuple[int, ...]
    logits: tuple[float, ...]  # They are already divided by the temperature.


@dataclass(frozen=True, slots=True)
class TokenTree:
    """Node 0 is the root, the sequence's last token. Entry i of each field is node i + 1.

    Parents come first, so every prefix is a tree. The empty tree is a plain step.
    """

    token_ids: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    probs: tuple[float, ...] = ()
    draws: tuple[Draw, ...] = ()  # Rejection sampling needs them. They are in node order.

    def __post_init__(self) -> None:
        _check_sizes(self.token_ids, self.parents, self.probs, self.draws)
        if not all(map(operator.le, self.parents, range(len(self.parents)))):
            raise ValueError("a tree lists each parent before its children")
        if self.draws:
            self._check_draws()

    def _check_draws(self) -> None:
        nodes = [draw.node for draw in self.draws]
        if nodes != sorted(set(nodes) & set(self.parents)):
            raise ValueError("a tree's draws belong to its parents, in order")
        for node, token_ids, logits in self.draws:
            if len(set(token_ids)) < len(token_ids):
                raise ValueError("a draw has distinct tokens, each with a logit")
            if not all(map(math.isfinite, logits)):
                raise ValueError("a draw's logits must be finite")
            children = self.child_tokens(node)
            if children != token_ids[: len(children)]:
                raise ValueError("a node's children are the first tokens of its draw")

    def __len__(self) -> int:
        return len(self.token_ids)

    @classmethod
    def chain(cls, token_ids: Sequence[int], probs: Sequence[float]) -> Self:
        return cls(tuple(token_ids), tuple(range(len(token_ids))), tuple(probs))

    @classmethod
    def of_paths(cls, probs: Mapping[tuple[int, ...], float]) -> Self:
        """Makes a node of each path from the root, in order. Each must come after its parent."""
        nodes = {path: node for node, path in enumerate([(), *probs])}
        parents = tuple(nodes[path[:-1]] for path in probs)
        return cls(tuple(path[-1] for path in probs), parents, tuple(probs.values()))

    @classmethod
    def likeliest(
        cls, probs: Mapping[tuple[int, ...], float], nodes: int = MAX_DRAFT_NODES
    ) -> Self:
        """Keeps the likeliest paths. Each must come after its parent, and be no likelier."""
        paths = sorted(filter(probs.get, probs), key=lambda path: -probs[path])[:nodes]
        return cls.of_paths({path: probs[path] for path in paths})

    @classmethod
    def from_proto(cls, message: common_pb2.TokenTree) -> "TokenTree":
        if not message.ByteSize():
            return NO_TREE
        token_ids, parents, probs = message.token_ids, message.parents, message.probs
        _check_sizes(token_ids, parents, probs, message.draws)  # An oversized tree is never copied.
        # Slices are used, since protobuf is several times slower to iterate over a repeated field.
        draws = tuple(Draw(d.node, tuple(d.token_ids), tuple(d.logits)) for d in message.draws[:])
        return cls(tuple(token_ids[:]), tuple(parents[:]), tuple(probs[:]), draws)

    def to_proto(self) -> common_pb2.TokenTree:
        self.write_to(message := common_pb2.TokenTree())
        return message

    def write_to(self, message: common_pb2.TokenTree) -> None:
        message.token_ids.extend(self.token_ids)
        message.parents.extend(self.parents)
        message.probs.extend(self.probs)
        for draw in self.draws:
            message.draws.add(**draw._asdict())

    @property
    def highest_token(self) -> int:
        drawn = [token for draw in self.draws for token in draw.token_ids]
        return max([0, *self.token_ids, *drawn])

    def child_tokens(self, node: int) -> tuple[int, ...]:
        pairs = zip(self.token_ids, self.parents, strict=True)
        return tuple(token for token, parent in pairs if parent == node)

    def shares(self) -> list[float]:
        """Each node's probability given its parent: in [0, 1], whatever the drafter sent."""
        probs = (1.0, *self.probs)
        pairs = zip(self.probs, self.parents, strict=True)
        return [min(1.0, own / probs[up]) if own > 0 < probs[up] else 0.0 for own, up in pairs]

    def prefix(self, nodes: int) -> "TokenTree":
        return self if nodes >= len(self) else self.keeping(range(1, nodes + 1))

    def keeping(self, nodes: Iterable[int]) -> "TokenTree":
        """The tree of just these draft nodes, which rise and include their parents."""
        entries = [node - 1 for node in nodes]
        if len(entries) == len(self):
            return self
        renumbered = {0: 0} | {entry + 1: node for node, entry in enumerate(entries, start=1)}
        parents = [self.parents[entry] for entry in entries]
        return TokenTree(
            tuple(self.token_ids[entry] for entry in entries),
            tuple(renumbered[parent] for parent in parents),
            tuple(self.probs[entry] for entry in entries),
            tuple(d._replace(node=renumbered[d.node]) for d in self.draws if d.node in parents),
        )

    def within_vocabulary(self, vocab_size: int) -> "TokenTree":
        """The longest prefix whose tokens all exist. A drafter's padding can be wider."""
        if self.highest_token < vocab_size:
            return self
        if self.draws:  # A cut that depended on a drawn token would bias the sample.
            raise ValueError("a draw has tokens outside the vocabulary")
        return self.prefix(next(i for i, token in enumerate(self.token_ids) if token >= vocab_size))

    def ancestor_masks(self) -> list[int]:
        """Returns a mask for each node, root first, with its own bit and its ancestors'."""
        masks = [1]
        for node, parent in enumerate(self.parents, start=1):
            masks.append(masks[parent] | 1 << node)
        return masks


def _check_sizes(token_ids: Sized, parents: Sized, probs: Sized, draws: Sequence[Any]) -> None:
    nodes = len(token_ids)
    if not nodes == len(parents) == len(probs):
        raise ValueError("a tree needs one parent and one prob for each token")
    if nodes > MAX_DRAFT_NODES:
        raise ValueError(f"a tree has at most {MAX_DRAFT_NODES} draft nodes, not {nodes}")
    if len(draws) > nodes:
        raise ValueError("a tree has at most one draw for each of its parents")
    for draw in draws[:]:
        if not len(draw.token_ids) == len(draw.logits) <= MAX_DRAW_TOKENS:
            raise ValueError(f"a draw has up to {MAX_DRAW_TOKENS} tokens, each with a logit")


NO_TREE = TokenTree()


def nodes_in(mask: int) -> list[int]:
    """The nodes of an ancestor mask, root first."""
    return [node for node in range(mask.bit_length()) if mask >> node & 1]
