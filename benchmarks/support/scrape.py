"""Reads a gateway's metrics."""

from collections.abc import Sequence
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def scrape(url: str) -> list[Sample]:
    with build_opener(ProxyHandler({})).open(f"{url}/metrics", timeout=10) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return [sample for family in families for sample in family.samples]


def total(samples: Sequence[Sample], name: str, **labels: str) -> float:
    """Raises KeyError for a series that is not there, which would otherwise read as idle."""
    values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    if not values:
        raise KeyError(name)
    return sum(values)
