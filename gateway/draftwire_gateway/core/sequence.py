"""One answer's state while it is served."""

import asyncio
from dataclasses import replace

import xxhash
from opentelemetry.trace import Span

from draftwire.v1 import common_pb2, gateway_pb2, target_pb2
from draftwire_gateway.errors import RequestError, TargetFailure
from draftwire_gateway.inputs.validation import Request
from draftwire_gateway.observability.stats import Tally
from draftwire_gateway.outputs.coalescer import Courier, Events, Outlet
from draftwire_gateway.outputs.processor import Answer
from draftwire_gateway.structured.constraint import Constraint, MaskedTree


class Generation:
    """`tokens` is the truth: the prompt, then what was emitted.

    The target has KV for `tokens[:target_held]`, and `target_held < len(tokens)` until the end,
    since the last token is the next tree's root. `evict` is all that preemption or a lost target
    takes.
    """

    def __init__(
        self,
        sequence_id: int,
        request: Request,
        answer: Answer,
        constraint: Constraint | None,
        tally: Tally,
        courier: Courier,
        events: Events,
        span: Span,
    ) -> None:
        self.sequence_id = sequence_id
        self.request = request
        self.constraint = constraint
        self.masking: asyncio.Future[MaskedTree] | None = None
        self.tally = tally
        self.span = span
        self.tokens = [*request.prompt, *answer.replayed.token_ids]
        self.target_held = 0
        self.is_placed = False  # Whether the target has looked for it in its prefix cache.
        self.follows_sibling = answer.choice > 0  # Which may hold the prompt's pages already.
        self.keeps_kv = False  # Once finished, for a conversation's next turn.
        self.continues: int | None = None  # The sequence of a conversation's last turn.
        self.done = False
        self.suspected_rows = range(0)  # They were in a pass when its target crashed.
        self.draft_failures = 0  # In a row.
        self.prompt_logprobs: list[target_pb2.RawLogprobs] = []
        is_scored = request.echo and request.logprobs is not None and answer.choice == 0
        self._prompt_scores_wanted = len(request.prompt) - 1 if is_scored else 0
        self.answer = answer
        self._courier, self._outlet = courier, Outlet(events, answer.choice)
        sampling = replace(request.sampling, seed=_seed_of(request.sampling.seed, answer.choice))
        self._adjusted_sampling = sampling.to_proto()
        self._plain_sampling = replace(sampling, adjustment=None).to_proto()
        self.finish_if_over()

    @property
    def emitted(self) -> int:
        return self.answer.length

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - self.answer.length

    @property
    def is_scoring_prompt(self) -> bool:
        return len(self.prompt_logprobs) < self._prompt_scores_wanted

    @property
    def awaits_masks(self) -> bool:
        return self.masking is not None and not self.masking.done()

    @property
    def breaks_drafters(self) -> bool:
        """The first failure may have been another request's doing."""
        return self.draft_failures >= 2

    def lookup(self) -> common_pb2.PrefixLookup:
        """Leaves out the tokens whose rows have to run for their logits."""
        end = len(self.prompt_logprobs) if self.is_scoring_prompt else -1
        return common_pb2.PrefixLookup(sequence_id=self.sequence_id, token_ids=self.tokens[:end])

    def place(self, held: int) -> None:
        self.target_held, self.is_placed = held, True
        self.tally.admit(held)

    def evict(self) -> None:
        self.target_held, self.is_placed, self.follows_sibling = 0, False, False

    def suspect(self, rows: range, *, is_certain: bool) -> None:
        """The rows are tried alone on the next target. It is certain if they crash that one too."""
        if is_certain:
            self.fail(TargetFailure("the request crashed two targets, so it is not tried again"))
        elif not self.suspected_rows:
            self.suspected_rows = rows

    def write_update(self, update: common_pb2.SequenceUpdate, held: int, end: int) -> None:
        adjustment = self.request.sampling.adjustment
        is_adjusted = adjustment and end == len(self.tokens) and adjustment.acts_at(end)
        update.sequence_id, update.held = self.sequence_id, held
        update.token_ids.extend(self.tokens[held:end])
        update.sampling.CopyFrom(self._adjusted_sampling if is_adjusted else self._plain_sampling)

    def commit(self, start: int, result: target_pb2.VerifyResult) -> gateway_pb2.Chunk | None:
        """Takes the result of the rows from `start`. Returns what was emitted, if anything."""
        token_ids, logprobs, chunk = result.token_ids[:], result.logprobs[:], None
        if scored := len(logprobs) and len(logprobs) - len(token_ids):
            self.prompt_logprobs[start : start + scored] = logprobs[:scored]
        if token_ids:
            response = self.answer.commit(token_ids, logprobs[scored:])
            chunk = response.chunk
            self.tokens += chunk.token_ids
            is_first = self.emitted == len(token_ids)
            send = self._courier.send if is_first or result.path else self._courier.send_soon
            send(self._outlet, response)
        return chunk

    def fail(self, error: RequestError) -> None:
        if not self.done:
            self.done = True
            self.tally.end("error")
            self._courier.send(self._outlet, error)

    def cancel(self) -> None:
        if not self.done:
            self.done = True
            self.tally.end("abort")

    def finish_if_over(self) -> None:
        if (reason := self.answer.finish_reason) and not self.is_scoring_prompt:
            self.done = True
            self.tally.end("length" if reason == gateway_pb2.FINISH_REASON_LENGTH else "stop")
            finish = gateway_pb2.Finish(
                choice=self.answer.choice,
                reason=reason,
                usage=self.tally.usage(),
                speculation=self.tally.counts,
                cached_tokens=self.tally.cached_tokens,
            )
            self._courier.send(self._outlet, gateway_pb2.GenerateResponse(finish=finish))


def _seed_of(seed: int, choice: int) -> int:
    """Hashed, since with `seed + choice` neighbouring seeds would share most of their answers."""
    return xxhash.xxh64_intdigest(str(choice).encode(), seed) if choice else seed
