"""How many draft nodes a round can afford, and the reasons for affording none. Pure."""

from dataclasses import dataclass
from enum import StrEnum

from draftwire.tree import MAX_DRAFT_NODES

# Past this, a node is so seldom accepted that drafting it costs more than it gains.
_MAX_CHOSEN_NODES = 15


class Fallback(StrEnum):
    """Why a round decoded plainly. The values are public: they are in responses and spans."""

    BATCH_FULL = "batch_full"
    DRAFT_DOWN = "draft_down"
    DRAFT_LATE = "draft_late"
    DRAFT_BEHIND = "draft_behind"
    DRAFT_CONTEXT = "draft_context"
    DRAFT_NO_ROOM = "draft_no_room"
    DRAFT_ERROR = "draft_error"


@dataclass(frozen=True)
class Policy:
    fixed_nodes: int | None
    cheap_rows: int
    max_rows: int

    def node_budget(self, requests: int, committed_rows: int) -> int:
        """For each of `requests`, in a pass that already has `committed_rows`."""
        if self.fixed_nodes is None:
            rows, most = min(self.cheap_rows, self.max_rows), _MAX_CHOSEN_NODES
        else:
            rows, most = self.max_rows, min(self.fixed_nodes, MAX_DRAFT_NODES)
        return max(0, min((rows - committed_rows) // max(requests, 1), most))
