"""The names of chat template variables that mean something to the gateway."""

from collections.abc import Iterable

# Qwen's, GLM's and Gemma's templates have the first name, and DeepSeek's and Granite's the second.
THINKING_SWITCHES = ("enable_thinking", "thinking")
# This is Qwen's name for showing the thoughts of earlier turns. It works with every template.
KEEP_THOUGHTS = "preserve_thinking"

# The renderer takes these itself, and so would not pass them on to the template.
_RESERVED = frozenset(
    [
        "chat_template",
        "continue_final_message",
        "conversations",
        "documents",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    ]
)


def reserved_variable(names: Iterable[str]) -> str | None:
    return min(_RESERVED.intersection(names), default=None)
