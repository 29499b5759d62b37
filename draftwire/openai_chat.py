"""What the objects of OpenAI's Chat Completions mean, for both the HTTP API and the client.

Each of those checks types in its own way, since the client must stay too small for pydantic.
A label is a field that cannot change the answer, so it is accepted and dropped.
"""

from collections.abc import Iterable

from draftwire.v1 import gateway_pb2

# Clients put these hints for other providers' prompt caches on any object. Ours needs none.
CACHE_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint"})
# Clients keep their own notes on a message, and other providers' signed forms of its reasoning.
MESSAGE_LABELS = frozenset(
    [
        "annotations",
        "extra_content",
        "id",
        "parsed",
        "provider_specific_fields",
        "reasoning_details",
        "reasoning_items",
        "status",
        "thinking_blocks",
    ]
)
# We lack these fields of a message, but these values of them ask for nothing.
MESSAGE_NEUTRAL: dict[str, tuple[object, ...]] = {"images": ([],), "prefix": (False,)}
# Clients keep these on a part of an earlier answer, from LangChain's `id` to Anthropic's
# `citations`. The text is whole without them.
PART_LABELS = frozenset(
    ["annotations", "citations", "extras", "id", "index", "logprobs", "parsed", "parsed_output"]
)
# These are left over from putting a stream together, from LiteLLM, and from Gemini's answers.
CALL_LABELS = frozenset({"index", "provider_specific_fields", "extra_content"})
# The openai package keeps its own copy of `arguments`.
CALLED_FUNCTION_LABELS = frozenset({"parsed_arguments"})
# Deferring a tool only saves context, and the model sees every tool.
TOOL_LABELS = frozenset({"defer_loading"})
# Every schema is held to strictly, which is also a way to follow it loosely.
SCHEMA_LABELS = frozenset({"name", "description", "strict"})

# OpenAI's two APIs name a text part differently, and clients mix the names.
TEXT_PART_TYPES = ("text", "input_text", "output_text")
TOOL_CHOICES = {
    "auto": gateway_pb2.TOOL_CHOICE_UNSPECIFIED,
    "none": gateway_pb2.TOOL_CHOICE_NONE,
    "required": gateway_pb2.TOOL_CHOICE_REQUIRED,
}
_MEDIA = {"image": "An image", "audio": "An audio clip", "video": "A video"}


def media_note(kind: str) -> str:
    """Returns what the model sees of a part of this type in a tool's result."""
    noun = next((noun for word, noun in _MEDIA.items() if word in kind), "A file")
    return f"[{noun} was left out, because this model reads only text.]"


def chat_message(
    *,
    role: str = "",
    content: Iterable[str] = (),
    refusal: str = "",
    reasoning: str = "",
    reasoning_content: str = "",
    name: str = "",
    tool_calls: Iterable[gateway_pb2.ToolCall] = (),
    tool_call_id: str = "",
) -> gateway_pb2.ChatMessage:
    """The keywords are a message's fields, and `content` has the text of each of its parts."""
    return gateway_pb2.ChatMessage(
        # "developer" is OpenAI's newer name for the same role, and open models do not know it.
        role="system" if role == "developer" else role,
        content="\n".join(content) or refusal,
        reasoning=reasoning or reasoning_content,
        name=name,
        tool_calls=tool_calls,
        tool_call_id=tool_call_id,
    )


def structures(kind: str, schema: str | None) -> list[tuple[str, str | bool | None]]:
    """Maps a response_format to GenerateRequest's `structure` fields, with None for unset."""
    if (kind == "json_schema") != (schema is not None):
        raise ValueError(
            'response_format has a json_schema if, and only if, its type is "json_schema"'
        )
    return [("json_object", kind == "json_object" or None), ("json_schema", schema)]
