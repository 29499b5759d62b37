"""API keys: who may enter, and whose cached text a request may meet."""

import hmac
from collections.abc import Mapping

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import Unauthenticated
from draftwire_gateway.inputs.validation import MAX_SALT_BYTES
from draftwire_gateway.options import GatewayOptions


class ApiKeys:
    def __init__(self, options: GatewayOptions) -> None:
        self._keys = [each.encode() for each in options.api_keys]
        self._shares_cache = options.share_cache_across_keys

    def check(self, headers: Mapping[str, str | bytes]) -> bytes:
        """Returns the caller's key, which is empty on a server without keys."""
        if not self._keys:
            return b""
        scheme, _, text = str(headers.get("authorization", "")).partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("send the API key as `authorization: Bearer KEY`")
        key = text.strip().encode()
        if not any(hmac.compare_digest(key, own) for own in self._keys):
            raise Unauthenticated("the API key is wrong")
        return key

    def scope(self, message: gateway_pb2.GenerateRequest, key: bytes) -> None:
        """Folds the key into `cache_salt`, which scopes all that is learned from a request.

        Every gateway gets the same salt for the same pair, and the key cannot be read from it.
        """
        salt = message.cache_salt.encode()
        # A salt that is too long is left for validation to refuse.
        if key and not self._shares_cache and len(salt) <= MAX_SALT_BYTES:
            message.cache_salt = hmac.new(key, salt, "sha256").hexdigest()
