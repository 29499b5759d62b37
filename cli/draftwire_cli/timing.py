"""Times one streamed answer, the same way for every server."""

import time


class Stopwatch:
    """Splits an answer's time into the time to first token and the decode time after it."""

    def __init__(self, started: float | None = None) -> None:
        """`started` is a reading of time.perf_counter(), by default now."""
        self._started = time.perf_counter() if started is None else started
        self.first_token_seconds = 0.0
        self.decode_seconds = 0.0
        self.decode_tokens = 0

    def count(self, tokens: int) -> None:
        elapsed = time.perf_counter() - self._started
        if self.first_token_seconds:
            self.decode_seconds = elapsed - self.first_token_seconds
            self.decode_tokens += tokens
        else:
            self.first_token_seconds = elapsed
