"""Commits a round's tokens one by one through stops and limits. Pure: values in, values out.

Going token by token makes the answer independent of how the tokens were grouped into rounds.
"""

from collections.abc import Sequence

from draftwire.v1 import gateway_pb2
from draftwire_gateway.requests import Request
from draftwire_gateway.stops import StopScanner
from draftwire_gateway.text import Detokenizer


class Answer:
    def __init__(self, request: Request, detokenizer: Detokenizer) -> None:
        self._request = request
        self._detokenizer = detokenizer
        self._stops = StopScanner(request.stop_strings)
        self._text_length = 0
        self.length = 0
        self.finish_reason = None if request.max_tokens else gateway_pb2.FINISH_REASON_LENGTH

    def commit(self, token_ids: Sequence[int]) -> gateway_pb2.Chunk:
        """Takes the accepted draft tokens and then the bonus token. Returns what is emitted."""
        pieces = []
        for token in token_ids:
            pieces.append(self._add(token))
            if self.finish_reason:
                break
        drafted = pieces[: len(token_ids) - 1]
        text = "".join(pieces)
        self._text_length += len(text)
        return gateway_pb2.Chunk(
            token_ids=token_ids[: len(pieces)],
            text=text,
            text_offset=self._text_length - len(text),
            drafted_tokens=len(drafted),
            drafted_text_length=sum(map(len, drafted)),
        )

    def _add(self, token: int) -> str:
        self.length += 1
        is_stop_token = token in self._request.stop_token_ids
        is_last = is_stop_token or self.length == self._request.max_tokens
        piece = "" if is_stop_token else self._detokenizer.add(token)
        text = self._stops.feed(piece + self._detokenizer.flush() if is_last else piece)
        if is_stop_token or self._stops.stopped:
            self.finish_reason = gateway_pb2.FINISH_REASON_STOP
        elif is_last:
            self.finish_reason = gateway_pb2.FINISH_REASON_LENGTH
        return text + self._stops.flush() if is_last else text
