"""Logs and counts the requests that fail, and the inputs that are ignored."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

logger = logging.getLogger(__name__)

# Clients choose the names, so only this many are remembered and logged.
MAX_LOGGED_NAMES = 512
_IGNORED = {
    "field": "ignoring the unknown field %r on %s",
    "tool": "leaving %r out of the prompt on %s, since only a provider can run that tool",
}


class Refusals(Collector):
    """Routes and statuses come from fixed sets, and causes have none of a client's text."""

    def __init__(self) -> None:
        self.labels: dict[str, str] = {}  # These name the model, once a target has answered.
        self._errors = Counter[tuple[str, str]]()
        self._ignored = Counter[tuple[str, str]]()
        self._logged: set[tuple[str, str]] = set()

    def refused(self, route: str, status: int | str, cause: str) -> None:
        self._errors[route, str(status)] += 1
        # A misspelt field's name is part of its cause, and must not start a new line.
        logger.warning(
            "%s failed with %s: %s", route, status, cause.encode("unicode_escape").decode()
        )

    def ignored(self, route: str, inputs: Iterable[tuple[str, str]]) -> None:
        """Takes each input's kind, which is "field" or "tool", and its name."""
        for kind, name in sorted(inputs):
            self._ignored[route, kind] += 1
            if (kind, name) not in self._logged and len(self._logged) < MAX_LOGGED_NAMES:
                self._logged.add((kind, name))
                logger.warning(_IGNORED[kind], name, route)

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, help, label, counts in (
            ("draftwire_request_errors", "Refused or failed requests.", "status", self._errors),
            (
                "draftwire_ignored_inputs",
                "Unknown fields, providers' tools.",
                "kind",
                self._ignored,
            ),
        ):
            family = CounterMetricFamily(name, help, labels=[*self.labels, "route", label])
            for values, count in counts.items():
                family.add_metric([*self.labels.values(), *values], count)
            yield family
