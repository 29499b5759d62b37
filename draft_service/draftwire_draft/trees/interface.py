"""What every way to grow a tree provides.

- BestFirst runs a fixed number of passes without a host sync, so it can be a CUDA graph.
- AdaptiveBestFirst decides after each pass whether another pays. A draft model uses it on a CPU.
- SampledTrees samples its tokens into a fixed shape, as rejection sampling needs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from draftwire.tree import TokenTree
from draftwire_draft.history import TokenHistory
from draftwire_draft.interface import DraftJob
from draftwire_draft.passes import Passes
from draftwire_engine.batch import Segment
from draftwire_engine.logits_processor import LogitsProcessor


class Roots(NamedTuple):
    """A batch of sequences. Each one's tree grows from its last token."""

    jobs: Sequence[DraftJob]  # It is empty during warm-up.
    segments: Sequence[Segment]
    histories: Sequence[TokenHistory]
    processor: LogitsProcessor
    start_passes: Callable[[], Passes]


class TreeBuilder(Protocol):
    """Builders are hashable, and jobs whose builders are equal run as one batch."""

    @property
    def cache_entries(self) -> int:
        """KV entries that each sequence needs past its root."""

    def grow(self, roots: Roots) -> list[TokenTree]:
        """A tree for each root, its likeliest nodes first. The caller cuts it to the budget."""
