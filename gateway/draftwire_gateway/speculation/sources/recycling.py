"""Token recycling (Luo et al., 2024): drafts from the target's logits of earlier rounds."""

import math
from collections import OrderedDict
from collections.abc import Iterator

from draftwire.v1 import common_pb2
from draftwire_gateway.speculation.sources.evidence import Evidence, TokenSource

TOP_LOGITS = 4
_SOURCE_BY_LENGTH = {2: TokenSource.RECYCLED_PAIR, 1: TokenSource.RECYCLED_TOKEN}
_MAX_CONTEXTS = 1 << 16

_Followers = tuple[tuple[int, int], ...]  # Each is a token and its probability in eighths.


class RecycledLogits:
    """The target's latest top tokens after each token and each pair of tokens, in each scope."""

    def __init__(self) -> None:
        self._latest: OrderedDict[tuple[bytes, str], _Followers] = OrderedDict()

    def note(self, scope: bytes, tail: str, top: common_pb2.TopLogits) -> None:
        logits = top.logits[:TOP_LOGITS]
        if not (logits and all(map(math.isfinite, logits))):
            return
        peak = max(logits)
        masses = [math.exp(logit - peak) for logit in logits]
        eighths = (round(8 * mass / sum(masses)) for mass in masses)
        followers = tuple(each for each in zip(top.token_ids[:], eighths, strict=False) if each[1])
        for length in _SOURCE_BY_LENGTH:
            self._latest[key := (scope, tail[-length:])] = followers
            self._latest.move_to_end(key)
            if len(self._latest) > _MAX_CONTEXTS:
                self._latest.popitem(last=False)

    def followers(self, scope: bytes, tail: str) -> Iterator[tuple[int, Evidence]]:
        for length, source in _SOURCE_BY_LENGTH.items():
            if followers := self._latest.get((scope, tail[-length:])):
                yield from ((token, (source, eighths)) for token, eighths in followers)
                return
