"""Compiles what a request's answer must match into an llguidance matcher."""

import json
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from draftwire.v1 import gateway_pb2
from draftwire_gateway import chat as chats
from draftwire_gateway import grammar_trial
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.json_text import read_json_object
from draftwire_gateway.text import TextCodec
from draftwire_gateway.tool_calls import CLOSE, OPEN

MAX_REGEX_LENGTH = 16 << 10

# A shorter grammar cannot nest deep enough to overflow a stack.
_TRIAL_LENGTH = 1024
_CACHED_GRAMMARS = 32
# Unbounded, a model that would rather not go on can write spaces until it runs out of tokens.
_JSON_STYLE = {"whitespace_pattern": r"[ \n\r\t]{1,40}"}
_MAX_ERROR_LENGTH = 300


def needs_grammar(message: gateway_pb2.GenerateRequest) -> bool:
    chat = message.chat
    has_strict_tools = chats.may_call_tools(chat) and any(tool.strict for tool in chat.tools)
    return _has_structure(message) or has_strict_tools or chats.must_call_tools(chat)


def compile_grammar(message: gateway_pb2.GenerateRequest, codec: TextCodec) -> LLMatcher:
    """Can take seconds, without the GIL. The matcher is shared, so work on a copy."""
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
    return _compile(grammar, vocabulary)


@lru_cache(_CACHED_GRAMMARS)  # Clients send the same few schemas over and over.
def _compile(grammar: str, vocabulary: LLTokenizer) -> LLMatcher:
    if len(grammar) > _TRIAL_LENGTH and not grammar_trial.survives(grammar):
        raise InvalidRequest(
            f"the schema or regex takes over {grammar_trial.CPU_SECONDS} s to compile, or its "
            "references nest too deep"
        )
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # Some faults show only here.
    raise_on_error(matcher)
    return matcher


def raise_on_error(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # Less the place in our own wrapping of it, and the listing or backtrace that follows.
        error = re.split(r"\n +\d+ \||<backtrace>", matcher.get_error())[0]
        cause = " ".join(re.sub(r"^at \d+\(\d+\): ", "", error).split())
        raise InvalidRequest(f"cannot follow the schema or regex: {cause[:_MAX_ERROR_LENGTH]}")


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
    if message.HasField("regex") or (is_required and _has_structure(message)):
        raise InvalidRequest("tools go with no regex, and a required call with no response format")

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
