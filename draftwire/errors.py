"""The errors that cross package boundaries."""

import signal

import grpc


class DraftwireError(Exception):
    """A call to a gateway failed. `code` is its gRPC status, and the text names the cause."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class StartupError(Exception):
    """A service cannot start, for a reason that its operator can fix. Shown as one line."""


class DeviceLost(Exception):
    """A worker's device can run nothing more, so the worker must end."""


def describe_status(status: int) -> str:
    """Says how a child process ended."""
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"ended with status {status}"
