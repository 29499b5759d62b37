"""API keys."""

import hmac
from collections.abc import Mapping, Sequence

from draftwire_gateway.errors import Unauthenticated


def check_api_key(headers: Mapping[str, str | bytes], api_keys: Sequence[str]) -> None:
    if api_keys:
        scheme, _, key = str(headers.get("authorization", "")).partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("send the API key as `authorization: Bearer KEY`")
        if not any(hmac.compare_digest(key.strip().encode(), own.encode()) for own in api_keys):
            raise Unauthenticated("the API key is wrong")
