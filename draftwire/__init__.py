"""The draftwire client. These names and `draftwire.v1` are public; other modules are internal."""

from draftwire.choice import Choice
from draftwire.client import AsyncClient, Client
from draftwire.conversation import AsyncConversation, Conversation
from draftwire.errors import DraftwireError
from draftwire.streams import AsyncStream, Stream

__all__ = [
    "AsyncClient",
    "AsyncConversation",
    "AsyncStream",
    "Choice",
    "Client",
    "Conversation",
    "DraftwireError",
    "Stream",
]
