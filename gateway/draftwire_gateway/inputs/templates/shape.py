"""Rewrites a history for a template that would drop, move or refuse a part of it.

No rewrite looks past the assistant's next message, so an agent's step only adds to the prompt.
"""

import hashlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, groupby, islice, takewhile

from draftwire_gateway.formats.call_text import call_text
from draftwire_gateway.formats.tools import ToolFormat
from draftwire_gateway.inputs.templates.history import Call, Turn, join, paragraphs, split_calls

# These stand where a template demands a message that the history does not have.
_OPENING, _ACKNOWLEDGEMENT = Turn("user", "Continue."), Turn("assistant", "OK.")
# Several templates compare each of a message's calls with each result, which takes quadratic time.
_MOST_CALLS = 128


@dataclass(frozen=True)
class Shape:
    """What a template needs. With none of these, it gets the history as it is."""

    text_arguments: bool = False  # Arguments are JSON text in place of an object.
    null_content: bool = False  # A message that has only calls has None for its content.
    short_ids: bool = False  # An id has nine characters.
    named_ids: bool = False  # The id is all that it shows of a call's function.
    calls_as_text: bool = False
    results_as_text: bool = False  # Results go in a user's message.
    stray_results_as_text: bool = False  # Only results that follow no call go there.
    text_before_calls: bool = False  # The text before calls is a message of its own.
    text_spliced: bool = False  # That text is put in once the template has written the calls.
    text_after_results: bool = False  # Text between calls and their results becomes a note.
    one_call: bool = False  # A message has at most one call.
    no_system: bool = False
    one_system: bool = False
    no_late_system: bool = False
    no_system_in_loop: bool = False  # No system message follows a tool's result.
    no_empty_answers: bool = False
    no_bare_thoughts: bool = False  # An answer that has only a thought counts as empty too.
    user_first: bool = False
    needs_user: bool = False  # The chat must have a user's message somewhere.
    alternates: bool = False  # A role never has two messages in a row.
    answers_results: bool = False  # A user's message never follows a result.


def reshape(history: list[Turn], shape: Shape, format: ToolFormat) -> list[Turn]:
    # The last message stays, since it may be the one to continue.
    history = [*(turn for turn in history[:-1] if not _is_empty_answer(turn, shape)), history[-1]]
    if shape.text_after_results:
        history = list(_text_after_results(iter(history)))
    turns = _with_ids(_attach_notes(history, shape), shape, format)
    history = list(split_calls(turns, 1 if shape.one_call else _MOST_CALLS))
    history = list(_as_user_text(history, shape))
    if shape.calls_as_text:
        history = [_calls_as_text(turn, format) for turn in history]
    if shape.alternates:
        history = list(_join_same_roles(history))
    if shape.text_before_calls:
        history = [part for turn in history for part in _text_and_calls(turn)]
    return list(_fill_gaps([part for turn in history for part in _calls_and_text(turn)], shape))


def _is_empty_answer(turn: Turn, shape: Shape) -> bool:
    shown = turn.content or turn.calls or (turn.reasoning and not shape.no_bare_thoughts)
    return shape.no_empty_answers and turn.role == "assistant" and not shown


def _text_after_results(turns: Iterator[Turn]) -> Iterator[Turn]:
    """Left before the results, such text would look like the answer to them."""
    for turn in turns:
        first, *texts = _calls_and_text(turn)
        yield first
        for text in texts:
            yield from islice(turns, len(turn.calls))
            yield Turn("user", f"Before this result came, you wrote:\n{text.content}", is_note=True)


def _attach_notes(history: list[Turn], shape: Shape) -> Iterator[Turn]:
    """As a user's turn, a note after a result would make templates drop the loop's thoughts."""
    groups: list[list[Turn]] = []
    for turn in history:
        is_note = turn.is_note or turn.role == "system"
        if not (is_note and groups and groups[-1][0].role == "tool"):
            groups.append([])
        groups[-1].append(turn)
    for group in groups:
        joins = shape.no_system_in_loop or any(each.is_note for each in group)
        yield from [join(group)] if joins else group


def _with_ids(turns: Iterator[Turn], shape: Shape, format: ToolFormat) -> Iterator[Turn]:
    """Some templates find a result's call by its id, and some demand a form of id."""

    def with_id(call: Call, is_distinct: bool) -> Call:
        number = next(numbers)
        given = call.id if is_distinct else f"call_{number}"
        digest = hashlib.sha256(given.encode()).hexdigest()
        own = format.call_id.format(name=call.name, number=number, digest=digest)
        if shape.short_ids and len(given) != 9:
            given = digest[:9]
        elif shape.named_ids and not given.startswith(own.rstrip("0123456789")):
            given = own
        return call._replace(id=given)

    numbers, waiting = count(), deque[Call]()
    for turn in turns:
        if turn.calls:
            is_distinct = len({call.id for call in turn.calls} - {""}) == len(turn.calls)
            waiting = deque(with_id(call, is_distinct) for call in turn.calls)
            turn = replace(turn, calls=tuple(waiting))
        yield replace(turn, call_id=waiting.popleft().id) if turn.function else turn


def _as_user_text(history: list[Turn], shape: Shape) -> Iterator[Turn]:
    """A system message is never moved to the start, since that would spoil the prefix cache."""
    start = [] if shape.no_system else list(takewhile(lambda t: t.role == "system", history))
    yield from [join(start)] if start and shape.one_system else start

    def rewrite(turn: Turn) -> Turn:
        is_stray = shape.stray_results_as_text and not turn.function
        if turn.role == "tool" and (shape.results_as_text or is_stray):
            return Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>")
        if turn.role == "system" and shape.no_late_system:
            return Turn("user", turn.content)
        return turn

    pairs = ((rewrite(turn), turn) for turn in history[len(start) :])
    for role, group in groupby(pairs, lambda pair: pair[0].role):
        new, old = zip(*group, strict=True)
        yield from [join(new)] if role == "user" and new != old else new


def _calls_as_text(turn: Turn, format: ToolFormat) -> Turn:
    if not turn.calls:
        return turn
    text = call_text(format, [(call.name, call.arguments) for call in turn.calls])
    return replace(
        turn, content=paragraphs(turn.content, text, turn.calls[-1].text_after), calls=()
    )


def _join_same_roles(history: list[Turn]) -> Iterator[Turn]:
    for role, group in groupby(history, lambda turn: turn.role):
        turns = list(group)
        yield from [join(turns)] if role in ("user", "assistant") else turns


def _text_and_calls(turn: Turn) -> list[Turn]:
    if not (turn.content and turn.calls):
        return [turn]
    return [replace(turn, calls=()), Turn("assistant", calls=turn.calls)]


def _calls_and_text(turn: Turn) -> list[Turn]:
    if not (turn.calls and (text := turn.calls[-1].text_after)):
        return [turn]
    calls = (*turn.calls[:-1], turn.calls[-1]._replace(text_after=""))
    return [replace(turn, calls=calls), Turn("assistant", text)]


def _fill_gaps(history: list[Turn], shape: Shape) -> Iterator[Turn]:
    start = list(takewhile(lambda turn: turn.role == "system", history))
    roles = [turn.role for turn in history[len(start) :]]
    is_answer_first = roles[:1] in (["assistant"], ["tool"])
    yield from start
    if (shape.user_first and is_answer_first) or (shape.needs_user and "user" not in roles):
        yield _OPENING
    previous = ""
    for turn in history[len(start) :]:
        if shape.answers_results and (previous, turn.role) == ("tool", "user"):
            yield _ACKNOWLEDGEMENT
        yield turn
        previous = previous if turn.role == "system" else turn.role
