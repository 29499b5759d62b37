"""The gateway's sequences, for tests without a model."""

import itertools

from draftwire.sampling import SamplingOptions
from draftwire_gateway.core.sequence import Sequence
from draftwire_gateway.request import Request

_IDS = itertools.count(1)


def sequence(prompt, max_tokens=100, listener=lambda _: True, **options):
    """`prompt` is its tokens, or how many."""
    tokens = (0,) * prompt if isinstance(prompt, int) else tuple(prompt)
    return Sequence(next(_IDS), Request(tokens, SamplingOptions(), max_tokens, **options), listener)
