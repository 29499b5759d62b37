"""Rewrites the target's chat markup as the draft's, under which an instruct model guesses better.

The drafter gets tokens and no messages. So the markup is learned by rendering the same short chats
with both templates, and pairing what stands between the messages.
"""

import re
from contextlib import suppress

from transformers import TokenizersBackend

_CHATS = (("user", "assistant", "user"), ("system", "user"))
_CONTENT = "DRAFTWIREMESSAGE"


class ChatMarkup:
    def __init__(self, target: TokenizersBackend, draft: TokenizersBackend) -> None:
        self._ours: dict[bytes, bytes] = {}
        for roles in _CHATS:
            # A template may be missing, or refuse a role in any way that it likes.
            with suppress(Exception):
                pairs = list(zip(_between(target, roles), _between(draft, roles), strict=True))
                self._ours |= {theirs: ours for theirs, ours in pairs if theirs.strip()}
        longest_first = sorted(self._ours, key=len, reverse=True)
        self._theirs = re.compile(b"|".join(map(re.escape, longest_first)))

    def rewrite(self, text: bytes) -> bytes:
        return self._theirs.sub(lambda found: self._ours[found[0]], text) if self._ours else text


def _between(tokenizer: TokenizersBackend, roles: tuple[str, ...]) -> list[bytes]:
    chat = [{"role": role, "content": _CONTENT} for role in roles]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return [each.encode() for each in str(text).split(_CONTENT)]
