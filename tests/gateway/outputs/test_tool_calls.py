import itertools
import random

import pytest

from draftwire_gateway.outputs.tool_calls import ToolCallParser

A = '<tool_call>\n{"name": "a", "arguments": {"x": ["}", "\\"</tool_call>"]}}\n</tool_call>'
B = '<tool_call>{"arguments": {"y": "é"}, "name": "b"}</tool_call>'
CALL_A, CALL_B = ("a", '{"x": ["}", "\\"</tool_call>"]}'), ("b", '{"y": "é"}')


def read(pieces, single=False):
    reader, text, calls = ToolCallParser(single=single), "", []
    for index, piece in enumerate(pieces, start=1):
        text += reader.feed(piece, is_last=index == len(pieces))
        for call in reader.take_pieces():
            assert bool(call.name) == bool(call.id) == (call.index == len(calls))
            calls += [(call.name, "")] * bool(call.name)
            calls[call.index] = (calls[call.index][0], calls[call.index][1] + call.arguments)
    return text, calls


@pytest.mark.parametrize(
    ("whole", "text", "calls"),
    [
        (f"So <{A}\n{B}\n done", "So <done", [CALL_A, CALL_B]),
        ('<tool_call>{"name": "c"}</tool_call>', "", [("c", "{}")]),
        ('<tool_call>{"name": "c"}', "", [("c", "{}")]),
        (A[:47], "", [("a", '{"x": ["')]),
        ('<tool_call>{"name":"c","arguments":{"x":1</tool_call>hi', "hi", [("c", '{"x":1')]),
        ("<tool_call>no</tool_call> <tool", None, []),
        ('<tool_call>{"name": 3}</tool_call><tool_call>[', None, []),
        ('<tool_call>{"arguments": "\\ud800", "name": "c"}</tool_call>', None, []),
    ],
)
def test_calls_read_the_same_in_any_pieces(whole, text, calls):
    rng = random.Random(0)
    for count in (0, 3, 9, len(whole) - 1):
        cuts = [0, *sorted(rng.sample(range(1, len(whole)), count)), len(whole)]
        pieces = [whole[start:end] for start, end in itertools.pairwise(cuts)]
        assert read(pieces) == (whole if text is None else text, calls)


def test_arguments_stream_before_their_call_ends():
    reader = ToolCallParser(single=False)
    reader.feed(A[:44], is_last=False)
    assert [(call.name, call.arguments) for call in reader.take_pieces()] == [("a", '{"x":')]


def test_a_single_call_ends_the_answer():
    assert read([A + B + "more"], single=True) == ("", [CALL_A])


@pytest.mark.parametrize(("length", "whole"), [(5, False), (44, False), (47, False), (-14, True)])
def test_a_call_is_whole_once_its_arguments_are(length, whole):
    reader = ToolCallParser(single=False)
    reader.feed(A[:length], is_last=True)
    assert reader.has_whole_calls == whole
