"""Turns one sequence's tokens into chunks: text, stops, logprobs, reasoning and calls. No I/O.

Going token by token makes the answer independent of how the tokens were grouped into rounds.
"""

from collections.abc import Sequence

from draftwire.v1 import gateway_pb2, target_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.outputs.detokenizer import Detokenizer
from draftwire_gateway.outputs.logprobs import describe_position
from draftwire_gateway.outputs.parser import AnswerParser
from draftwire_gateway.outputs.stops import StopScanner
from draftwire_gateway.request import Request
from draftwire_gateway.tokenizer import TextCodec


class OutputProcessor:
    def __init__(self, request: Request, codec: TextCodec) -> None:
        self.request = request
        self._codec = codec
        self._detokenizer = Detokenizer(
            codec.tokenizer, request.prompt, request.skip_special_tokens
        )
        self._stops = StopScanner(
            request.stop_strings, request.hidden_stops, keeps=request.keeps_stop
        )
        self._parser = request.parsing and AnswerParser(
            request.parsing, origin=hash((request.sampling.seed, request.choice, request.prompt))
        )
        self._marker_tokens = request.parsing.marker_tokens if request.parsing else {}
        self._decoded_length = 0
        self._text_length = 0  # Less, by what is held back or is not text.
        self.token_ids: list[int] = []  # Those that were emitted.
        self.finish_reason = None if request.max_tokens else gateway_pb2.FINISH_REASON_LENGTH
        self.replayed = gateway_pb2.Chunk()  # What a client that resumes has already.
        if request.resumed_tokens:
            self._replay(request.resumed_tokens)

    def process(
        self, token_ids: Sequence[int], logprobs: Sequence[target_pb2.RawLogprobs] = ()
    ) -> gateway_pb2.GenerateResponse:
        """Takes the accepted draft tokens and then the bonus token. Returns what is emitted."""
        response = gateway_pb2.GenerateResponse()
        chunk, pieces = response.chunk, []
        for index, token in enumerate(token_ids):
            if logprobs:
                raw, offset = logprobs[index], self._decoded_length
                chunk.logprobs.append(describe_position(self._codec, token, raw, offset))
            pieces.append(self._add(token))
            if self.finish_reason:
                break
        chunk.choice, chunk.text_offset = self.request.choice, self._text_length
        chunk.token_ids.extend(token_ids[: len(pieces)])
        chunk.text = text = "".join(pieces)
        self._text_length += len(text)
        if drafted := pieces[: len(token_ids) - 1]:
            chunk.drafted_tokens, chunk.drafted_text_length = len(drafted), sum(map(len, drafted))
        if self._parser:
            self._parser.move_into(chunk)
        return response

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    @property
    def stop_string(self) -> str:
        return self._stops.stopped if self._stops.stopped in self.request.named_stops else ""

    def _replay(self, token_ids: Sequence[int]) -> None:
        if not self.finish_reason:
            self.replayed = self.process(token_ids).chunk
        if (emitted := len(self.token_ids)) < len(token_ids):
            raise InvalidRequest.of(
                None, f"resume has {len(token_ids)} tokens of an answer that ends after {emitted}"
            )

    def _add(self, token: int) -> str:
        self.token_ids.append(token)
        is_stop_token = token in self.request.stop_token_ids
        is_last = is_stop_token or len(self.token_ids) == self.request.max_tokens
        text = "" if is_stop_token and not self.request.keeps_stop else self._decode(token)
        if is_last:
            text += self._detokenizer.flush()
        self._decoded_length += len(text)
        if self.request.stop_strings and len(self.token_ids) > self.request.min_tokens:
            hidden = -1 if token in self._marker_tokens else token  # A marker is in the text.
            text = self._stops.feed(text, hidden) + (self._stops.flush() if is_last else "")

        if is_stop_token or self._stops.stopped:
            self.finish_reason = gateway_pb2.FINISH_REASON_STOP
        elif is_last:
            self.finish_reason = gateway_pb2.FINISH_REASON_LENGTH
        if parser := self._parser:
            text = parser.feed(text, self.finish_reason)
            self.finish_reason = parser.finish_reason(self.finish_reason)
        return text

    def _decode(self, token: int) -> str:
        if token in self._marker_tokens and self.request.skip_special_tokens:
            return self._detokenizer.flush() + self._marker_tokens[token]
        return self._detokenizer.add(token)
