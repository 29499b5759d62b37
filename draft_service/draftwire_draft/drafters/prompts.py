"""Chooses how much of a long prompt a draft model reads: its opening, and its end."""

from collections.abc import Callable, Sequence

_OPENING_TOKENS = 64  # These hold the attention sink, and usually the instruction.
# Cuts fall on multiples of this, so that the next turn finds the same one in the prefix cache.
_CUT_STEP = 256
# The end of a translated text may be cut differently once more follows.
_SEAM_TOKENS = 8


def shorten(
    token_ids: Sequence[int],
    translate: Callable[[Sequence[int]], list[int]],
    cached_length: Callable[[list[int]], int],
    context: int,
    most_uncached: int,
) -> list[int]:
    """The longest prompt that fits the `context` and leaves at most so many tokens to prefill."""
    length, step = len(token_ids), max(min(_CUT_STEP, context // 8), 1)
    opening = translate(token_ids[: min(_OPENING_TOKENS, step)])

    def prompt(cut: int, end: int) -> list[int]:
        return (opening if cut else []) + translate(token_ids[cut:end])

    first = -(-max(length - context, 0) // step) * step
    *cuts, last = range(first, max(length - step, first + 1), step)
    for cut in cuts:
        # Once it is cut anyway, room is left for the answer.
        most = min(most_uncached, context // 2) if cut else most_uncached
        longest = context - step if cut else context
        start = prompt(cut, cut + step)
        if length - cut <= most or cached_length(start) >= len(start) - _SEAM_TOKENS:
            whole = prompt(cut, length)
            if len(whole) <= longest and len(whole) - cached_length(whole) <= most:
                return whole
    return prompt(last, length)[-max(context - step, 1) :]
