"""The gRPC settings that the client and the services share."""

from typing import Any

# gRPC's own retries heed this trailer, and so does the client.
DO_NOT_RETRY = ("grpc-retry-pushback-ms", "-1")
QUICK_RECONNECTS: list[tuple[str, Any]] = [
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 3_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
]


def keepalive(interval_ms: int, timeout_ms: int) -> list[tuple[str, Any]]:
    """During a call, a frozen or cut-off peer is noticed within the sum of these times."""
    return [
        ("grpc.keepalive_time_ms", interval_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]
