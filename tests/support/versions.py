"""Tells which weights gave an answer."""

import grpc
import pytest

from draftwire import DraftwireError

PROMPT = "the quick brown fox jumps over the lazy dog, and then the slow green turtle " * 2
SAMPLED = {"max_tokens": 24, "temperature": 1, "seed": 7, "ignore_eos": True}


def ask(client, model=None, **options):
    return client.generate(PROMPT, model=model, timeout=60, **SAMPLED | options)


def result(stream):
    """The numerics id that an answer claims, and each choice's tokens."""
    return stream.wait().start.numerics_id, [list(each.token_ids) for each in stream.choices]


def answer(client, model=None, **options):
    return result(ask(client, model, **options))


def refusal(code, call, *arguments, **options):
    with pytest.raises(DraftwireError) as raised:
        call(*arguments, **options)
    assert raised.value.code == grpc.StatusCode[code], raised.value
    return str(raised.value)
