"""Shortens the loops in which a template scans all other messages for each message.

They take quadratic time, which is most of a minute for Gemma 4 at 4,096 messages.
"""

import re
from functools import cache
from typing import Any

from draftwire_gateway.inputs.templates.history import Turn

# Gemma 4's loops run on idly once they have set a flag.
_IDLE = r"in range\(.*\) -%\}(?=\s*\{%- if (?:not )?(ns_tool_scan\.stopped|\w+_nt\.found) -%\})"
# gpt-oss's asks whether an answer follows a call, and the last answer is enough to tell.
_LATER = r"""\[loop\.index:\](?= %\}\s*\{%- if \w+\.role == 'assistant' and "tool_calls" not in)"""


def shortened(source: str, turns: list[Turn]) -> dict[str, Any]:
    """The renderer's inputs for a template that gives the same text."""
    answers = (i for i, turn in enumerate(turns) if turn.role == "assistant" and not turn.calls)
    return {"chat_template": _rewrite(source), "last_answer": max(answers, default=0) - len(turns)}


@cache
def _rewrite(source: str) -> str:
    source = re.sub(_IDLE, r"\g<0>{%- if \1 -%}{%- break -%}{%- endif -%}", source)
    return re.sub(_LATER, r"\g<0>[last_answer:][:1]", source)
