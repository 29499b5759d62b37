"""How a service's requests map to steps and to messages."""

from collections.abc import Sequence
from typing import Any


class RequestModes:
    """Each request is one step with one response. A service with other modes overrides this."""

    def announcement(self, request: Any) -> Any:
        """A message to write before the request's step, which no other request then shares."""

    def has_steps(self, request: Any) -> bool:
        """Whether the request may go on for several steps, until the stream's next one arrives."""
        return False

    def next_step(self, request: Any, response: Any) -> Any:
        """The request that follows from the response without the gateway, or None."""

    def messages(self, request: Any, responses: Sequence[Any]) -> Sequence[Any]:
        """The messages that carry responses which are ready at the same time."""
        return responses
