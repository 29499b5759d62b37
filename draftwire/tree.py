"""Token trees: what a drafter proposes and a target verifies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from draftwire.v1 import common_pb2

# With the root, a node's ancestors fit the bits of a non-negative int64.
MAX_DRAFT_NODES = 62


@dataclass(frozen=True, slots=True)
class TokenTree:
    """Node 0 is the root, the sequence's last token. Entry i of each field is node i + 1.

    Parents come first, so every prefix is a tree. The empty tree is a plain step.
    """

    token_ids: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    chances: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not len(self.token_ids) == len(self.parents) == len(self.chances):
            raise ValueError("a tree needs one parent and one chance for each token")
        if len(self) > MAX_DRAFT_NODES:
            raise ValueError(f"a tree has at most {MAX_DRAFT_NODES} draft nodes, not {len(self)}")
        if not all(0 <= parent <= index for index, parent in enumerate(self.parents)):
            raise ValueError("a tree lists each parent before its children")

    def __len__(self) -> int:
        return len(self.token_ids)

    @classmethod
    def chain(cls, token_ids: Sequence[int], chances: Sequence[float]) -> Self:
        return cls(tuple(token_ids), tuple(range(len(token_ids))), tuple(chances))

    @classmethod
    def from_proto(cls, message: common_pb2.TokenTree) -> Self:
        return cls(tuple(message.token_ids), tuple(message.parents), tuple(message.chances))

    def to_proto(self) -> common_pb2.TokenTree:
        return common_pb2.TokenTree(
            token_ids=self.token_ids, parents=self.parents, chances=self.chances
        )

    def prefix(self, nodes: int) -> "TokenTree":
        if nodes >= len(self):
            return self
        return TokenTree(self.token_ids[:nodes], self.parents[:nodes], self.chances[:nodes])

    def within_vocabulary(self, vocab_size: int) -> "TokenTree":
        """The longest prefix whose tokens all exist. A drafter's padding can be wider."""
        unknown = (index for index, token in enumerate(self.token_ids) if token >= vocab_size)
        return self.prefix(next(unknown, len(self)))

    def ancestor_masks(self) -> list[int]:
        """For each node, root first: a bit for the node itself and for each of its ancestors."""
        masks = [1]
        for node, parent in enumerate(self.parents, start=1):
            masks.append(masks[parent] | 1 << node)
        return masks


def nodes_in(mask: int) -> list[int]:
    """The nodes of an ancestor mask, root first."""
    return [node for node in range(mask.bit_length()) if mask >> node & 1]
