import pytest

from tests.support.chats import matcher_of, served

PLAIN = "{{ messages[-1].content }}"


@pytest.mark.parametrize("template", [PLAIN, PLAIN + "{# </think> #}<think>"])
@pytest.mark.parametrize("options", ["", '%llguidance {"no_forcing": false}\n'])
def test_a_grammar_that_forces_endless_text_still_gives_masks(template, options):
    model = served(template)
    grammar = options + 'start: /[bc]/ "xyz" /[de]/ /a+/ "a" // A last comment.'
    matcher = matcher_of(model, grammar=grammar, separate_reasoning=True)
    assert matcher.consume_tokens(model.codec.encode("</think>" * ("think" in template) + "b"))
    assert not matcher.compute_ff_tokens()  # If it forced "xyz", it would hang further on.
    [a] = model.codec.encode("a")
    assert matcher.consume_tokens(model.codec.encode("xyzd"))
    assert not matcher.compute_ff_tokens()
    assert matcher.compute_bitmask()[a // 8] >> a % 8 & 1
