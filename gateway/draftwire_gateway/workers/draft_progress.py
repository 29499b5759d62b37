"""The gateway's record of how far a drafter has got with each sequence. It does no I/O."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from draftwire.v1 import draft_pb2
from draftwire_gateway.batch import ScheduledSequence


@dataclass(slots=True)
class _Progress:
    num_computed_tokens: int = 0
    has_run: bool = False  # It is False while the sequence has only been looked up.


class DraftProgress:
    """Its counts are those that the drafter will have once it has read all that was sent."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Progress] = {}

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._by_id

    def num_computed_tokens(self, sequence: ScheduledSequence) -> int:
        progress = self._by_id.get(sequence.sequence_id)
        return min(progress.num_computed_tokens, sequence.end) if progress else 0

    def note_run(self, sequence_id: int, num_computed_tokens: int) -> None:
        self._by_id[sequence_id] = _Progress(num_computed_tokens, has_run=True)

    def release(self, sequence_id: int) -> bool:
        """Returns whether the drafter knows the sequence."""
        return self._by_id.pop(sequence_id, None) is not None

    def add_lookups(
        self, request: draft_pb2.ProposeRequest, sequences: Iterable[ScheduledSequence]
    ) -> Callable[[draft_pb2.ProposeResponse], None]:
        """Looks up the sequences that have not run. Returns the function that notes the hits."""
        asked = {}
        for each in sequences:
            progress = self._by_id.setdefault(each.sequence_id, _Progress())
            if not progress.has_run:
                each.write_lookup(request.lookups.add(), length := each.length - each.is_decode)
                asked[each.sequence_id] = progress, length

        def note_hits(response: draft_pb2.ProposeResponse) -> None:
            for outcome in response.lookups:
                if outcome.sequence_id in asked:
                    progress, length = asked[outcome.sequence_id]
                    progress.num_computed_tokens = min(outcome.num_computed_tokens, length)

        return note_hits
