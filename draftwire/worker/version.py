"""The version of the protocol between a gateway and its workers. Both must have the same."""

import grpc

from draftwire.rpc import Context

# It rises with each change to the workers' protos that a peer of the last release would misread.
PROTOCOL_VERSION = 5


def describe_mismatch(worker: int, gateway: int) -> str:
    theirs = gateway or "an older one"  # A gateway before version 5 sends no version.
    return (
        f"the worker speaks protocol version {worker}, and the gateway {theirs}; "
        "run the same release of draftwire on both"
    )


async def require_same_version(gateway: int, context: Context) -> None:
    """Fails an Info call, without which a gateway gives a worker no work."""
    if gateway != PROTOCOL_VERSION:
        cause = describe_mismatch(PROTOCOL_VERSION, gateway)
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, cause)
