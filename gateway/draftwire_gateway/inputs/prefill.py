"""Finds the part of an answer that the client wrote, which a grammar has to start after."""

from collections.abc import Sequence

from draftwire.v1 import gateway_pb2
from draftwire_gateway.inputs.grammar import covers_thought, needs_grammar
from draftwire_gateway.request import Parsing, Thought
from draftwire_gateway.served_model import ServedModel


def prefill_of(
    message: gateway_pb2.GenerateRequest,
    model: ServedModel,
    prompt: Sequence[int],
    parsing: Parsing | None,
) -> str:
    """It is empty for a request that has no grammar."""
    if not (message.chat.continue_final_message and needs_grammar(message)):
        return ""
    text = message.chat.messages[-1].content
    if not model.codec.decode(prompt[-2:])[-1:].isspace():  # Many templates trim a message.
        text = text.rstrip()
    if not (message.regex or message.grammar):  # No grammar of ours starts with white space.
        text = text.lstrip()
    if not parsing or covers_thought(message, parsing):
        return text
    if parsing.thought is Thought.OPEN:
        return ""
    format = parsing.reasoning
    if parsing.separates and text.lstrip().startswith(format.open):
        return text.partition(format.close)[2].lstrip("\n")
    return text
