"""Carries texts past a template that would drop them, to be put back in what it renders."""

import re
import secrets
from collections.abc import Callable


class Placeholders:
    def __init__(self) -> None:
        self._key = secrets.token_hex(8)  # It is random, so no message can contain it.
        self._texts: list[str] = []

    def add(self, text: str) -> str:
        self._texts.append(text)
        return f"{self._key}{len(self._texts) - 1}x"

    def restore(self, prompt: str, before: str, write: Callable[[str, str], str]) -> str:
        """`write` joins a text and what the regex `before` matched ahead of its placeholder.

        A copy of a placeholder that stands anywhere else is removed.
        """
        if not self._texts:
            return prompt
        placeholder = rf"{self._key}(\d+)x\n*"
        prompt = re.sub(
            f"({before}){placeholder}",
            lambda match: write(self._texts[int(match[2])], match[1]),
            prompt,
        )
        return re.sub(placeholder, "", prompt)
