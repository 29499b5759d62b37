"""Writes what a request's answer must match as an llguidance grammar."""

import json
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs import chat as chats
from draftwire_gateway.inputs.json_text import read_json_object
from draftwire_gateway.outputs.tool_calls import CLOSE, OPEN
from draftwire_gateway.tokenizer import TextCodec

MAX_REGEX_LENGTH = 256 << 10

# Unbounded, a model that would rather not go on can write spaces until it runs out of tokens.
_JSON_STYLE = {"whitespace_pattern": r"[ \n\r\t]{1,40}"}


def needs_grammar(message: gateway_pb2.GenerateRequest) -> bool:
    chat = message.chat
    has_strict_tools = chats.may_call_tools(chat) and any(tool.strict for tool in chat.tools)
    return _has_structure(message) or has_strict_tools or chats.must_call_tools(chat)


def write_grammar(message: gateway_pb2.GenerateRequest, codec: TextCodec) -> str:
    vocabulary = codec.vocabulary
    if vocabulary is None:
        raise InvalidRequest("structured output needs a tokenizer that llguidance can read")
    if chats.may_call_tools(message.chat):
        grammar = LLMatcher.grammar_from_lark(_tool_grammar(message, vocabulary))
    elif message.HasField("regex"):
        if (length := len(message.regex)) > MAX_REGEX_LENGTH:
            raise InvalidRequest(f"a regex may have {MAX_REGEX_LENGTH} characters, not {length}")
        grammar = LLMatcher.grammar_from_regex(message.regex)
    else:
        grammar = LLMatcher.grammar_from_lark(f"start: {_answer_json(message)}")
    return grammar


def _has_structure(message: gateway_pb2.GenerateRequest) -> bool:
    return message.json_object or message.HasField("json_schema") or message.HasField("regex")


def _answer_json(message: gateway_pb2.GenerateRequest) -> str:
    if message.json_object:
        return _json({"type": "object"})
    return _json(read_json_object("the schema", message.json_schema))


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({'x-guidance': _JSON_STYLE} | schema)}"


def _tool_grammar(message: gateway_pb2.GenerateRequest, vocabulary: LLTokenizer) -> str:
    chat = message.chat
    is_required = chats.must_call_tools(chat)
    if message.HasField("regex"):
        raise InvalidRequest("a request that may call tools cannot also have a regex or a choice")
    if is_required and _has_structure(message):
        raise InvalidRequest("a request that must call a tool cannot also have a response format")

    bodies = []
    for tool in chat.tools:
        if chat.required_tool in ("", tool.name):
            schema = chats.parameters_of(tool) if is_required or tool.strict else {}
            head = json.dumps(f'{{"name": "{tool.name}", "arguments": ', ensure_ascii=False)
            bodies.append(f"{head} {_json({'type': 'object'} | schema)}")
    opening, closing = (_marker(each, vocabulary) for each in (OPEN, CLOSE))
    rules = [
        f'rest: "\\n" ({" | ".join(bodies)}) "}}\\n" {closing}',
        f'calls: {opening} rest ("\\n" {opening} rest)*',
        # Prose cannot spell out the marker, since what follows it would be read as a call.
        f"PROSE: /(?s:.*)/ & ~/(?s:.*){OPEN}(?s:.*)/",
    ]
    if is_required:
        rules.append(f"start: {opening} rest" if chat.required_tool else "start: calls")
    elif _has_structure(message):
        rules.append(f"start: calls | {_answer_json(message)}")
    elif opening.startswith("<"):
        rules.append("start: PROSE calls?")
    else:
        rules.append(f'start: PROSE | lead rest ("\\n" {opening} rest)*')
        rules.append(f"lead[lazy]: /(?s:.*)/ {opening}")
    return "\n".join(rules)


def _marker(text: str, vocabulary: LLTokenizer) -> str:
    """To llguidance an added token in angle brackets is not text, and is named by its id."""
    token, *more = vocabulary.tokenize_str(text, parse_special=True)
    return f"<[{token}]>" if not more and vocabulary.is_special_token(token) else json.dumps(text)
