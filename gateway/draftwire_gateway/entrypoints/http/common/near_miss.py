"""Tells a field that a newer client has added from a mistake."""

from collections.abc import Iterable
from difflib import SequenceMatcher

MAX_NAME_LENGTH = 100
# Each unknown name is compared with every known one, so their number needs a limit.
MAX_IGNORED_NAMES = 128
_MIN_SIMILARITY = 0.85
_MIN_LENGTH_FOR_TYPO = 5

# These have a meaning on another API's objects. Ignoring one would lose a call or a schema.
MISPLACED = frozenset(
    ["input_schema", "json_schema", "parameters", "schema", "tool_call_id", "tool_calls"]
)


def near_miss(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that this one probably misspells."""
    given = _letters(name)
    return next((each for each in known if _is_close(given, _letters(each))), None)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _is_close(given: str, known: str) -> bool:
    if len(given) == len(known):
        changes = sum(a != b for a, b in zip(given, known, strict=True))
        is_swap = changes <= 2 and sorted(given) == sorted(known)
        if is_swap or (changes == 1 and len(given) >= _MIN_LENGTH_FOR_TYPO):
            return True
    matcher = SequenceMatcher(None, given, known)
    return matcher.real_quick_ratio() >= _MIN_SIMILARITY and matcher.ratio() >= _MIN_SIMILARITY
