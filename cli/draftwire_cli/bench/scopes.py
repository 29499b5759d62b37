"""Keeps a gateway from drafting an answer from an earlier one to the same prompt."""

import secrets
from collections import Counter

from draftwire_cli.bench.server import Options
from draftwire_cli.prompts import BenchPrompt


class Scopes:
    """No two uses of a prompt share a `cache_salt`. Different prompts do, as a user's would."""

    def __init__(self) -> None:
        # It is not seeded, since the server outlives this process.
        self._run = secrets.token_hex(8)
        self._uses: Counter[str] = Counter()

    def options_for(self, prompt: BenchPrompt) -> Options:
        self._uses[prompt.text] += 1
        return {"cache_salt": f"{self._run}-{self._uses[prompt.text]}"}
