"""A gateway's guess at what one target has in its prefix cache: what it has sent there lately."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

_BLOCK_TOKENS = 32


def prefix_keys(tokens: Sequence[int], salt: bytes) -> list[int]:
    """Returns a key for each whole block, which stands for all the tokens up to its end."""
    keys, key = [], int.from_bytes(salt)
    for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
        keys.append(key := hash((key, *tokens[end - _BLOCK_TOKENS : end])))
    return keys


class Prefixes:
    def __init__(self, kv_tokens: int) -> None:
        self._capacity = kv_tokens // _BLOCK_TOKENS
        self._keys: OrderedDict[int, None] = OrderedDict()  # The least recently used is first.

    def cached_tokens(self, keys: Sequence[int]) -> int:
        return _BLOCK_TOKENS * sum(1 for _ in takewhile(self._keys.__contains__, keys))

    def note(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # A prefix is forgotten from its end, as the target's is.
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)
