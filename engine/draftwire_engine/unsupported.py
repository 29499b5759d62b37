"""Refuses, or warns of, the settings of a checkpoint that the engine does not apply."""

import logging
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

logger = logging.getLogger(__name__)


def refuse_if(feature: str, is_used: object) -> None:
    """Call it within `reading`, which adds the name of the checkpoint."""
    if is_used:
        raise ValueError(f"it uses {feature}, which draftwire does not support")


def warn_of_unknown(where: str, settings: Mapping[str, Any], known: Collection[str]) -> None:
    """Only warns, since tools leave harmless notes in these places and transformers skips them."""
    if keys := [key for key, x in settings.items() if key not in known and x not in (None, [], {})]:
        _warn(where, ", ".join(sorted(keys)))


@cache  # Every layer's settings are checked, and one warning is enough.
def _warn(where: str, keys: str) -> None:
    logger.warning("%s has settings that draftwire does not know or apply: %s", where, keys)
