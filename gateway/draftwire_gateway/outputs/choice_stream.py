"""Turns one sequence's outputs into the events of its request's stream."""

from draftwire.v1 import gateway_pb2, target_pb2
from draftwire_gateway.core.sequence import SequenceOutput
from draftwire_gateway.errors import RequestError
from draftwire_gateway.observability.stats import SequenceStats
from draftwire_gateway.outputs.coalescer import Coalescer, Destination, Events, join
from draftwire_gateway.outputs.logprobs import keep_top
from draftwire_gateway.outputs.processor import OutputProcessor


class ChoiceStream:
    def __init__(
        self,
        processor: OutputProcessor,
        stats: SequenceStats,
        coalescer: Coalescer,
        events: Events,
        interval: int,
    ) -> None:
        self.processor, self._stats, self._coalescer = processor, stats, coalescer
        self._destination = Destination(events, processor.request.choice)
        self._interval = interval
        self._waiting: gateway_pb2.GenerateResponse | None = None  # It has too few tokens yet.
        self.prompt_logprobs: list[target_pb2.RawLogprobs] = []
        self.is_open = True
        if processor.finish_reason and not processor.request.num_prompt_logprobs:
            self._finish()

    def take(self, output: SequenceOutput | RequestError) -> bool:
        """Returns whether it wants more. What comes after the finish is dropped."""
        if not self.is_open:
            return False
        if isinstance(output, RequestError):
            self.close("error")
            self._send(output)
            return False
        proposal, result, token_ids, verify_seconds, is_last, scheduled_at, cached_tokens = output
        if not self._stats.scheduled:
            self._stats.note_scheduled(scheduled_at, cached_tokens)
        request, logprobs = self.processor.request, result.logprobs[:]
        scored = max(len(logprobs) - len(token_ids), 0)
        if scored:
            start = proposal.sequence.start
            self.prompt_logprobs[start:] = keep_top(logprobs[:scored], request.prompt_logprobs)
        if token_ids and request.only_prefills:
            self._finish()
        elif token_ids:
            is_first = not self.processor.token_ids
            event = self.processor.process(token_ids, keep_top(logprobs[scored:], request.logprobs))
            self._stats.count_round(proposal, result, event.chunk, verify_seconds)
            if is_first or len(token_ids) > 1:
                self._send(event)
            else:
                self._send_plain_step(event)
        if self.processor.finish_reason and (token_ids or is_last):
            self._finish()
        return self.is_open

    def flush(self) -> None:
        """Delivers the tokens that wait to be joined with later ones."""
        self._release_waiting()
        self._coalescer.flush(self._destination)

    def close(self, reason: str) -> None:
        if self.is_open:
            self.is_open = False
            self._stats.end(reason)

    def _send(self, event: gateway_pb2.GenerateResponse | RequestError) -> None:
        self._release_waiting()
        self._coalescer.send(self._destination, event)

    def _send_plain_step(self, event: gateway_pb2.GenerateResponse) -> None:
        if self._waiting:
            join(self._waiting.chunk, event.chunk)
        self._waiting = self._waiting or event
        if len(self._waiting.chunk.token_ids) >= self._interval:
            self._release_waiting()

    def _release_waiting(self) -> None:
        if self._waiting:
            self._coalescer.send_soon(self._destination, self._waiting)
            self._waiting = None

    def _finish(self) -> None:
        processor = self.processor
        reason = processor.finish_reason or gateway_pb2.FINISH_REASON_LENGTH
        self.close("length" if reason == gateway_pb2.FINISH_REASON_LENGTH else "stop")
        usage = gateway_pb2.Usage(
            prompt_tokens=len(processor.request.prompt),
            completion_tokens=len(processor.token_ids),
            reasoning_tokens=processor.reasoning_tokens,
        )
        finish = gateway_pb2.Finish(
            choice=processor.request.choice,
            reason=reason,
            stop_string=processor.stop_string,
            usage=usage,
            speculation=self._stats.counts,
            cached_tokens=self._stats.cached_tokens,
        )
        self._send(gateway_pb2.GenerateResponse(finish=finish))
