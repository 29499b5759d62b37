"""Walks the request types of the openai and anthropic packages, one field's value at a time."""

import json
import re
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from draftwire_gateway.entrypoints.http.anthropic.request import MessagesRequest
from draftwire_gateway.entrypoints.http.common.body import parse
from draftwire_gateway.entrypoints.http.openai.chat_request import ChatRequest
from draftwire_gateway.entrypoints.http.openai.completion_request import CompletionRequest
from draftwire_gateway.entrypoints.http.responses.request import ResponsesRequest
from draftwire_gateway.errors import InvalidRequest

SAMPLES = {str: ["f"], int: [1], float: [0.5], bool: [True, False], object: [{}]}
HI = [{"role": "user", "content": "Hi"}]


def examples(kind, walked):
    """Yields each value with its path. The first value is the smallest."""
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        yield from examples(args[0], walked)
    elif origin in (Union, UnionType):
        for each in args:
            yield from examples(each, walked)
    elif origin is Literal:
        yield from ((f"={each}", each) for each in args)
    elif origin is dict:
        yield "", {}
    elif is_typeddict(kind):
        yield from objects(kind, walked)
    elif origin and issubclass(origin, Iterable):
        yield from ((path, [value]) for path, value in examples(args[0], walked))
    elif kind is not NoneType:
        yield from ((f"={value}" * (kind is bool), value) for value in SAMPLES.get(kind, ()))


def objects(kind, walked):
    hints = get_type_hints(kind, include_extras=True)
    names = [name for name in hints if get_origin(hints[name]) is Required or name == "type"]
    least = {name: next(examples(hints[name], walked), ("", {}))[1] for name in names}
    tag = least.get("type", least.get("role"))
    prefix = f"<{tag}>" if tag else ""
    yield prefix, least
    if kind in walked:  # Its fields were tried where it first stood.
        return
    walked.add(kind)
    for name, hint in hints.items():
        for path, value in examples(hint, walked):
            yield f"{prefix}.{name}{path}", least | {name: value}


WITH_IMAGES = r"[<=](computer|browser_toolset|video_)"
USERS_MEDIA = r"^\w+<\w+>.content<(image|input_(image|audio|file|video)|file|container_upload)"
NOT_FOR_THE_MODEL = "allowed_callers=(?!direct)"
# The example names a tool that the request lacks, or no tool.
BAD_EXAMPLE = (
    r"reference<(namespace>|\w+>.namespace)|^tool_choice<(allowed_tools|shell|apply_patch)>"
)
BAD_EXAMPLE += r"|reference<\w+>.type=(\w*shell|apply_patch)"
# Each API has a request to start from, and patterns for the paths of all that it refuses.
CHAT = (
    ChatRequest,
    {"messages": HI, "logprobs": True, "tools": [{"function": {"name": "f"}}]},
    [
        USERS_MEDIA,
        BAD_EXAMPLE,
        "audio",
        "^moderation",
        "^store=True",
        "^function",  # The request has tools, so it cannot have functions too.
    ],
)
RESPONSES = (
    ResponsesRequest,
    {"input": "Hi", "tools": [{"type": "function", "name": "f"}]},
    [
        *(WITH_IMAGES, USERS_MEDIA, NOT_FOR_THE_MODEL, BAD_EXAMPLE),
        "^(background=True|store=True|conversation|previous_response_id|prompt($|[.]))",
        "^(context_management|moderation|top_logprobs|include=.*logprobs)",
        "^input<(compaction|item_reference)",
        "^tool_choice<(file_search|mcp|programmatic_tool_calling)>",
        "reasoning.(experimental|mode($|=pro))",
    ],
)
MESSAGES = (
    MessagesRequest,
    {"messages": HI, "max_tokens": 1, "tools": [{"name": "f", "input_schema": {}}]},
    [
        *(WITH_IMAGES, USERS_MEDIA, NOT_FOR_THE_MODEL),
        r"^\w+<\w+>.content<document>($|.(?!source<text>|source<content>(?!.content<image>)))",
        "<wait_2|status=running",
        "^(container|compaction|thread|resumption<enabled>)|<compaction>"
        "|^context_management.edits<(clear_tool_uses|compact)"
        "|^messages<system>($|.role|.clear_at)",  # These examples have no content.
    ],
)


@pytest.mark.parametrize(
    ("params", "schema", "request_", "refused"),
    [
        (completions.CompletionCreateParamsBase, CompletionRequest, {"prompt": "Hi"}, ["^suffix"]),
        (chat.CompletionCreateParamsBase, *CHAT),
        (responses.ResponseCreateParamsBase, *RESPONSES),
        (messages.MessageCreateParamsBase, *MESSAGES),
        (beta_messages.MessageCreateParamsBase, *MESSAGES),
    ],
    ids=["completions", "chat", "responses", "messages", "beta"],
)
def test_every_input_is_known_and_only_the_listed_are_refused(params, schema, request_, refused):
    errors, ignored, walked = {}, set(), set()
    hints = get_type_hints(params, include_extras=True)
    hints.pop("betas", None)  # The package sends these as a header.
    for name, hint in hints.items():
        for path, value in examples(hint, walked):
            try:
                parse(json.dumps(request_ | {name: value}).encode(), schema, ignored).to_requests(0)
            except InvalidRequest as error:
                errors[name + path] = error
    assert not [name for kind, name in ignored if kind == "field"]
    assert not {p: str(e) for p, e in errors.items() if not re.search("|".join(refused), p)}
    assert all(any(re.search(pattern, path) for path in errors) for pattern in refused)
    assert all(error.param in str(error) for error in errors.values())
