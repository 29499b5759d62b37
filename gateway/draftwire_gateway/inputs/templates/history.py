"""A chat's messages, with each tool's result bound to its call. No template is involved yet."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any, NamedTuple

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.json_text import read_arguments

_NO_RESULT = "This call has returned no result."


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]
    text_after: str = ""  # The assistant wrote this after the call, and before any result.


@dataclass(frozen=True)
class Turn:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str = ""
    call_id: str = ""
    function: str = ""  # Whose result this is. It is empty for a result that follows no call.
    is_note: bool = False  # A note has the user's role, but the client wrote it and not the user.


def read_history(messages: Iterable[gateway_pb2.ChatMessage], is_prompt: bool) -> list[Turn]:
    """Calls are followed at once by one result each, in their order. Only a chat that is no prompt
    for an answer may end with calls."""
    history: list[Turn] = []
    called: dict[str, str] = {}  # Each earlier call's function, by id.
    for is_assistant, group in groupby(map(_turn, messages), lambda turn: turn.role == "assistant"):
        turns = list(group)
        if is_assistant:
            first = next((i for i, turn in enumerate(turns) if turn.calls), len(turns) - 1)
            history += [*turns[:first], _join_calls(turns[first:])]
            called |= {call.id: call.name for call in history[-1].calls if call.id}
        else:
            history += _bind(history[-1].calls if history else (), turns, called)
    if is_prompt:
        history += _bind(history[-1].calls, [], called)
    return list(split_calls(iter(history)))


def join(turns: Sequence[Turn]) -> Turn:
    """One message with the first one's role."""
    return replace(
        turns[0],
        content=paragraphs(*(turn.content for turn in turns)),
        reasoning=paragraphs(*(turn.reasoning for turn in turns)),
        calls=tuple(call for turn in turns for call in turn.calls),
    )


def _join_calls(turns: list[Turn]) -> Turn:
    """Makes one message of a message with calls and those that follow it."""
    calls, texts = list(turns[0].calls), defaultdict[int, list[str]](list)
    for turn in turns[1:]:
        if turn.content.strip():
            texts[len(calls) - 1].append(turn.content)
        calls += turn.calls
    placed = (call._replace(text_after=paragraphs(*texts[i])) for i, call in enumerate(calls))
    return replace(join(turns), content=turns[0].content, calls=tuple(placed))


def split_calls(turns: Iterator[Turn], most: int | None = None) -> Iterator[Turn]:
    """Starts a message after `most` calls or at text between two, behind the earlier results."""
    for turn in turns:
        calls, start = turn.calls, 0
        for end, call in enumerate(calls[:-1], 1):
            if call.text_after or end - start == most:
                yield replace(turn, calls=(*calls[start : end - 1], call._replace(text_after="")))
                yield from islice(turns, end - start)
                turn, start = Turn("assistant", call.text_after), end
        yield replace(turn, calls=calls[start:])


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _turn(message: gateway_pb2.ChatMessage) -> Turn:
    if message.tool_calls and message.role != "assistant":
        raise InvalidRequest(
            f"only an assistant's message has tool calls, not {message.role!r:.64}",
            param="messages",
            cause="only an assistant's message has tool calls",
        )
    return Turn(
        # "developer" is OpenAI's newer name for the role, which open models were not trained on.
        role="system" if message.role == "developer" else message.role,
        content=message.content,
        reasoning=message.reasoning,
        calls=tuple(
            Call(call.id, call.name, read_arguments(call.arguments)) for call in message.tool_calls
        ),
        name=message.name,
        call_id=message.tool_call_id,
        is_note=message.role == "user" and is_reminder(message.content),
    )


def is_reminder(text: str) -> bool:
    """Whether the user says nothing in it, so a blank text counts too."""
    *blocks, rest = text.split("</system-reminder>")
    return not rest.strip() and all(x.lstrip().startswith("<system-reminder>") for x in blocks)


def _bind(calls: Sequence[Call], turns: list[Turn], called: dict[str, str]) -> list[Turn]:
    """`turns` are all that stand between the calls and the assistant's next message."""
    answers: list[list[Turn]] = [[] for _ in calls]
    by_id = {call.id: answer for call, answer in zip(calls, answers, strict=True)}
    with_id, without_id, others = [], [], []
    for turn in turns:
        if turn.role != "tool":
            others.append(turn)
        elif turn.call_id and turn.call_id in by_id:
            with_id.append(turn)
        elif function := called.get(turn.call_id):
            # Moving a late result up to its call would change the prompt that is already cached.
            text = f"The earlier call of {function} ({turn.call_id}) returned:\n{turn.content}"
            others.append(Turn("user", text, is_note=True))
        elif not calls:
            others.append(turn)
        elif turn.call_id and "" not in by_id:
            raise InvalidRequest(
                f"a tool's result has the id {turn.call_id!r:.128}, but no call has",
                param="messages",
                cause="a result has an id that no call has",
            )
        else:
            without_id.append(turn)

    def assign(results: list[Turn], key: Callable[[str, str], object]) -> list[Turn]:
        """Gives each to the first unanswered call with its key, and returns those left over."""
        free, rest = defaultdict[object, deque[list[Turn]]](deque), list[Turn]()
        for call, answer in zip(calls, answers, strict=True):
            if not answer:
                free[key(call.id, call.name)].append(answer)
        for result in results:
            queue = free[key(result.call_id, result.name)]
            (queue.popleft() if queue else rest).append(result)
        return rest

    # Where ids are the same or are missing, the function's name decides, and then the order.
    for repeated in assign(assign(with_id, lambda id, name: (id, name)), lambda id, _: id):
        by_id[repeated.call_id].append(repeated)
    if assign(assign(without_id, lambda _, name: name), lambda *_: None):
        raise InvalidRequest.of(
            "messages", "there are more results than tool calls; give each its tool_call_id"
        )
    results = (
        replace(join(answer or [Turn("tool", _NO_RESULT)]), function=call.name or "unknown")
        for call, answer in zip(calls, answers, strict=True)
    )
    return [*results, *others]
