"""What a round asks of a policy."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.policy.timings import Timings


class Load(NamedTuple):
    """A round before any tree is added."""

    requests: int  # That take a single step.
    prompt_rows: int = 0
    graphs: Sequence[common_pb2.GraphShape] = ()

    @property
    def crowding_rows(self) -> int:
        """The prompts' rows in the trees' pass. With graphs, prompts have a pass of their own."""
        return 0 if self.graphs else self.prompt_rows


class Budget(NamedTuple):
    nodes: int  # For each request.
    fallback: Fallback | None = None
    # To ask for where the tree can be pruned afterwards, so that rows can go to the best of all.
    candidates: int = 0
    # What the drafter's time costs, and the chance below which a node is not worth its row.
    tokens_per_second: float = 0.0
    least_chance: float = 0.0
    seconds_saved_per_token: float = 0.0
    is_probe: bool = False


class Probe(NamedTuple):
    requests: int
    budget: Budget


class Policy(Protocol):
    timings: Timings

    def budget(self, load: Load) -> Budget: ...

    def catches_up(self, budget: Budget, seconds: float, tokens_left: int) -> bool:
        """Whether drafting for a request will repay the seconds that the drafter is behind."""

    def probe(self, load: Load, backlogs: Sequence[float]) -> Probe | None:
        """Takes the rising backlogs, in seconds, of the requests that would go without, and says
        whether a try is due for the first of them."""

    def prune(self, load: Load, budget: Budget, trees: Sequence[TokenTree]) -> list[TokenTree]:
        """The parts of the trees to verify."""

    def note_outcome(self, proposed: TokenTree, token_ids: Sequence[int]) -> None:
        """Takes a tree as it was before pruning, and the tokens that followed its root."""
