"""The same budget whatever it costs, so that no tree depends on a time."""

from collections.abc import Sequence

from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2
from draftwire_gateway.policy.interface import Budget, Load, Probe
from draftwire_gateway.policy.ladder import first_rung
from draftwire_gateway.policy.timings import Timings


class FixedPolicy:
    def __init__(self, target: target_pb2.TargetServiceInfoResponse, nodes: int) -> None:
        self.timings = Timings(target)
        self._nodes = nodes
        self._max_rows = target.max_pass_rows

    def budget(self, load: Load) -> Budget:
        rung = first_rung(self._nodes, load, self._max_rows)
        return rung._replace(candidates=rung.nodes)

    def catches_up(self, budget: Budget, seconds: float, tokens_left: int) -> bool:
        return True

    def probe(self, load: Load, backlogs: Sequence[float]) -> Probe | None:
        return None

    def prune(self, load: Load, budget: Budget, trees: Sequence[TokenTree]) -> list[TokenTree]:
        return list(trees)

    def note_outcome(self, proposed: TokenTree, token_ids: Sequence[int]) -> None:
        """It has nothing to learn."""
