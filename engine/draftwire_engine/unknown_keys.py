"""Names the settings of a checkpoint that no reader here knows."""

import logging
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

logger = logging.getLogger(__name__)


def warn_of_unknown(where: str, settings: Mapping[str, Any], known: Collection[str]) -> None:
    """For places where tools also leave notes, and whose usual readers skip what they lack."""
    if keys := [key for key, x in settings.items() if key not in known and x not in (None, [], {})]:
        _warn(where, ", ".join(sorted(keys)))


@cache  # A config is read several times.
def _warn(where: str, keys: str) -> None:
    logger.warning("%s has settings that draftwire does not know or apply: %s", where, keys)
