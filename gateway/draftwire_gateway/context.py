"""What all parts of a gateway share."""

from typing import NamedTuple

from draftwire.tracing import Tracing
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.served_model import ServedModel


class Context(NamedTuple):
    options: GatewayOptions
    model: ServedModel
    tracing: Tracing
    metrics: Metrics
