"""Granite's <response> tags, through the output processor."""

import pytest

from tests.support.chats import TEMPLATE, parsed, served


@pytest.fixture(scope="module")
def granite():
    return served(TEMPLATE + "{# <think></think> <response></response> #}")


@pytest.mark.parametrize(
    ("whole", "text"),
    [
        ("<think>a</think><response>b c</response>", "b c"),
        ("<think>a</think>\n <response>\nb\n</response>\n", "b"),
        ("<think>a</think><response><response>b</response></response>", "<response>b</response>"),
        ("<think>a</think><response>b</response> c</resp", "b</response> c</resp"),
        ("<think>a</think>b \n<response>c</response> ", "b \n<response>c</response> "),
        ("<response>b</response>", "<response>b</response>"),
    ],
)
def test_the_tags_around_an_answer_that_follows_a_thought_are_removed(granite, whole, text):
    assert parsed(granite, whole).text == text
    assert parsed(granite, whole, separate_reasoning=False).text == whole
