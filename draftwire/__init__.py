"""The draftwire client. These names and `draftwire.v1` are public; other modules are internal."""

from draftwire.client import AsyncClient, AsyncStream, Client, Stream
from draftwire.errors import DraftwireError

__all__ = ["AsyncClient", "AsyncStream", "Client", "DraftwireError", "Stream"]
