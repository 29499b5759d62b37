"""Admits sequences to one target's KV cache, and picks each round's rows. It does no I/O."""

from collections import deque
from collections.abc import Container, Iterable

from draftwire.v1 import common_pb2
from draftwire_gateway.batch import (
    MAX_STEPS,
    Proposal,
    ScheduledSequence,
    SchedulerOutput,
    StepResult,
)
from draftwire_gateway.core.sequence import Sequence, SequenceOutput
from draftwire_gateway.errors import InvalidRequest, RequestError, TargetFailure

# Each running sequence has this much KV kept free, so that an admission does not soon preempt it.
_KV_HEADROOM_TOKENS = 32
# Each prompt logprob takes a row of logits on the target.
_MAX_SCORED_ROWS = 256
_FAILED = (common_pb2.ITEM_STATUS_INVALID, common_pb2.ITEM_STATUS_FAILED)


class Scheduler:
    """Schedules by priority and then by arrival, with chunked prefill."""

    def __init__(self, max_running: int, max_rows: int) -> None:
        self.max_running = min(max_running, max_rows)
        self._max_rows = max_rows
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}
        # These have finished, and keep their KV for a conversation's next turn.
        self.retained: list[Sequence] = []
        self._released: list[int] = []

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def has_free_slot(self) -> bool:
        return len(self) < self.max_running

    def retire(self) -> list[Sequence]:
        """Retains or releases the finished sequences, and returns them."""
        finished = [each for each in self.running.values() if each.is_finished]
        for sequence in finished:
            self.retained.append(self.running.pop(sequence.id))
        self._release_retained([each for each in self.retained if not each.keeps_kv])
        return finished

    def take_released(self) -> list[int]:
        """The sequences whose KV the target must now free."""
        released, self._released = self._released, []
        return released

    def schedule(
        self, kv: common_pb2.WorkerLoad, kv_reserve: int, most_rows: int, blocked: Container[int]
    ) -> SchedulerOutput:
        """Every running sequence gets one row, and the prefills share the rest.

        Retained sequences give way if fewer than `kv_reserve` tokens of KV are free.
        """
        shortfall = self._admit(kv) if self.waiting else 0
        if self.retained and not self._released:  # With releases pending, `kv` is out of date.
            self._free_retained(max(shortfall, kv_lacking(kv, kv_reserve)))
        spare_rows = max(min(self._max_rows, most_rows) - len(self.running), 0)
        # With KV about to be freed, the next round may admit a sequence.
        steps = 1 if shortfall and self._released else MAX_STEPS
        ready = [each for each in self.running.values() if each.id not in blocked]
        if isolated := next(filter(_must_run_alone, ready), None):
            rows = _next_rows(isolated, spare_rows)
            return SchedulerOutput(
                [rows], spare_rows - (rows.end - rows.start - 1), is_isolated=True
            )
        scheduled, misses, shares = [], 0, _share_prefill_rows(ready, spare_rows)
        for sequence in ready:
            scheduled.append(rows := _next_rows(sequence, shares.get(sequence.id, 0)))
            spare_rows -= rows.end - rows.start - 1
            steps = min(steps, 1 if sequence.crashed_rows else sequence.tokens_left)
            if rows.needs_lookup:
                misses += max(rows.start - sequence.expected_hit, 0)
        return SchedulerOutput(scheduled, spare_rows, min(misses, spare_rows), max(steps, 1))

    def commit(self, step: StepResult) -> list[tuple[Sequence, SequenceOutput]]:
        outputs = []
        seconds = step.rpc.response.timings.compute_seconds if step.rpc.response else 0
        for proposal, result in zip(step.proposals, step.results, strict=False):
            sequence = self.running[proposal.sequence.sequence_id]
            if result.outcome.status in _FAILED:
                sequence.abort(_refusal(proposal, result.outcome))
            elif not sequence.is_finished:
                hit = step.cache_hits.get(sequence.id, 0)
                outputs.append((sequence, sequence.commit(proposal, result, hit, seconds)))
        return outputs

    def note_crash(self, scheduled: Iterable[ScheduledSequence], *, ran_alone: bool) -> None:
        """Has each of a crashed pass's sequences tried alone on the next target."""
        for each in scheduled:
            sequence = self.running[each.sequence_id]
            if ran_alone:
                cause = "the request crashed two targets, so it is not tried again"
                sequence.abort(TargetFailure(cause))
            else:
                sequence.note_crash(each.end)

    def evict_all(self) -> list[Sequence]:
        """Evicts all from a lost target, and returns the unfinished sequences, oldest first."""
        unfinished = [s for s in (*self.running.values(), *self.waiting) if not s.is_finished]
        for sequence in unfinished:
            sequence.evict()
        return unfinished

    @property
    def can_free_kv(self) -> bool:
        """Whether KV can be freed without a preemption."""
        return bool(self.retained) or any(each.is_finished for each in self.running.values())

    def make_room(self, kv_rank: int) -> bool:
        """Frees KV on that rank of the target. Returns whether it preempted a sequence."""
        if any(each.is_finished for each in self.running.values()):
            return False
        if self.retained:
            self._free_retained(1)
            return False
        last = max(
            self.running.values(), key=lambda each: (each.kv_rank == kv_rank, each.queue_order)
        )
        del self.running[last.id]
        last.evict()
        last.join(self.waiting)
        self._released.append(last.id)
        return True

    def _admit(self, kv: common_pb2.WorkerLoad) -> int:
        """Returns the tokens of KV that the next waiting sequence lacks."""
        free = kv.free_kv_tokens - sum(map(_kv_still_needed, self.running.values()))
        free_window = kv.free_window_tokens - sum(
            _window_still_needed(each, kv) for each in self.running.values()
        )
        while self.waiting and len(self.running) < self.max_running:
            # A stop string can be found after the sequence was evicted.
            if (sequence := self.waiting[0]).is_finished:
                self.waiting.popleft()
                continue
            free -= _kv_still_needed(sequence) - self._shared_tokens(sequence, kv.page_tokens)
            # A lone sequence needs no headroom, and on an empty target waiting frees no KV.
            fits_alone = free + _KV_HEADROOM_TOKENS >= 0 or kv.free_kv_tokens == kv.total_kv_tokens
            if free < 0 and (self.running or not fits_alone):
                return -free
            if kv.HasField("longest_free_kv_tokens"):
                needed = len(sequence.tokens) + (_KV_HEADROOM_TOKENS if self.running else 0)
                if needed > kv.longest_free_kv_tokens:
                    return needed - kv.longest_free_kv_tokens
            free_window -= _window_still_needed(sequence, kv)
            if free_window < 0:
                return -free_window
            self.running[sequence.id] = self.waiting.popleft()
            # The previous turn's last page enters the prefix cache only once it is released.
            self._release_retained(
                [each for each in self.retained if each.id == sequence.previous_turn_id]
            )
        return 0

    def _shared_tokens(self, sequence: Sequence, page_tokens: int) -> int:
        """Counts the tokens in the prompt's full pages that another choice of the request has."""
        if not (sequence.shares_prompt_kv and page_tokens):
            return 0
        prompt, running = sequence.request.prompt, self.running.values()
        computed = (each.num_computed_tokens for each in running if each.request.prompt is prompt)
        shared = min(max(computed, default=0), len(sequence.tokens) - 1)
        return shared - shared % page_tokens

    def _free_retained(self, tokens: int) -> None:
        """Frees the oldest first, after one that the next waiting sequence would free anyway."""
        continued = self.waiting[0].previous_turn_id if self.waiting else None
        for sequence in sorted(self.retained, key=lambda each: each.id != continued):
            if tokens > 0:
                self._release_retained([sequence])
                tokens -= sequence.num_computed_tokens

    def _release_retained(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.retained.remove(sequence)
            self._released.append(sequence.id)


def _share_prefill_rows(sequences: list[Sequence], spare_rows: int) -> dict[int, int]:
    """Half the rows go to the prompts with the least left, so that none waits for a far longer
    one. The rest go by priority and arrival, so that a long one is never starved."""
    prefills = [each for each in sequences if each.num_computed_tokens + 1 < len(each.tokens)]
    prefills.sort(key=lambda each: each.queue_order)
    wanted = {each.id: _prefill_rows_left(each) for each in prefills}
    shares = dict.fromkeys(wanted, 0)

    def hand_out(rows: int, order: Iterable[int]) -> None:
        for sequence_id in order:
            taken = min(wanted[sequence_id] - shares[sequence_id], rows)
            shares[sequence_id] += taken
            rows -= taken

    hand_out(spare_rows // 2, sorted(wanted, key=wanted.__getitem__))
    hand_out(spare_rows - sum(shares.values()), wanted)
    return shares


def _prefill_rows_left(sequence: Sequence) -> int:
    """Counts the rows beyond the one that every sequence gets."""
    expects_hit = sequence.needs_lookup and not sequence.scores_prompt
    done = sequence.expected_hit if expects_hit else sequence.num_computed_tokens
    return max(len(sequence.tokens) - done - 1, 0)


def _must_run_alone(sequence: Sequence) -> bool:
    """Whether its next rows were in a pass that crashed a target."""
    return (
        bool(sequence.crashed_rows) and sequence.num_computed_tokens >= sequence.crashed_rows.start
    )


def _next_rows(sequence: Sequence, spare_rows: int) -> ScheduledSequence:
    start, end = sequence.num_computed_tokens, len(sequence.tokens)
    if sequence.crashed_rows and not _must_run_alone(sequence):
        end = min(end, sequence.crashed_rows.start)
    if sequence.scores_prompt:  # Prompt logprobs need every row but the last, which only samples.
        end = min(end, start + _MAX_SCORED_ROWS, len(sequence.tokens) - (not sequence.tokens_left))
    elif sequence.needs_lookup:
        start = end - 1
    return sequence.scheduled(start, min(end, start + 1 + spare_rows))


def kv_lacking(kv: common_pb2.WorkerLoad, tokens: int) -> int:
    """By how many tokens the fuller group is short of a new sequence this long, if positive."""
    in_window = min(tokens, kv.sequence_window_tokens) - kv.free_window_tokens
    return max(tokens - kv.free_kv_tokens, in_window)


def _window_still_needed(sequence: Sequence, kv: common_pb2.WorkerLoad) -> int:
    most = kv.sequence_window_tokens
    return min(len(sequence.tokens) + _KV_HEADROOM_TOKENS, most) - min(
        sequence.num_computed_tokens, most
    )


def _kv_still_needed(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.num_computed_tokens + _KV_HEADROOM_TOKENS


def _refusal(proposal: Proposal, outcome: common_pb2.ItemOutcome) -> RequestError:
    """A target calls an item invalid when its masks and options leave no token to pick."""
    adjustment = proposal.sequence.request.sampling.adjustment
    restricts = proposal.masks or (adjustment and adjustment.acts_at(proposal.sequence.length))
    if outcome.status == common_pb2.ITEM_STATUS_INVALID and restricts:
        return InvalidRequest.of(None, f"the answer cannot go on: {outcome.detail}")
    return TargetFailure(f"the target could not run the request: {outcome.detail}")
