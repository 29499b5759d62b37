"""The draftwire client. These names and `draftwire.v1` are public; other modules are internal."""

from importlib.util import find_spec as _find_spec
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
        if "LLM" not in __all__:
            raise ImportError(
                "draftwire.LLM runs a model in this environment, but only the client is installed. "
                "Run `pip install .` at the top of draftwire's repository, or reach a running "
                "server with draftwire.Client."
            )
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
# `from draftwire import *` must work with the client alone. mypy would always apply the removal.
if not TYPE_CHECKING and not _find_spec("draftwire_cli"):
    __all__.remove("LLM")
