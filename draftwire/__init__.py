"""The draftwire client. These names and `draftwire.v1` are public; other modules are internal."""

from typing import TYPE_CHECKING

from draftwire.client.choice import Choice
from draftwire.client.clients import AsyncClient, Client
from draftwire.client.conversation import AsyncConversation, Conversation
from draftwire.client.streams import AsyncStream, Stream
from draftwire.errors import DraftwireError

if TYPE_CHECKING:
    from draftwire_cli.llm import LLM
else:

    def __getattr__(name: str) -> type:
        """LLM starts the services, so it lives above them, and is imported only when used."""
        if name != "LLM":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from draftwire_cli.llm import LLM

        return LLM


__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncConversation",
    "AsyncStream",
    "Choice",
    "Client",
    "Conversation",
    "DraftwireError",
    "Stream",
]
