"""Streams that ask for known answers over and over, and record pauses and changed answers."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from draftwire import AsyncClient, AsyncStream, DraftwireError
from draftwire_cli.prompts import DEFAULT_PROMPTS, read_prompts


class Question(NamedTuple):
    turns: list[str]  # More than one make a conversation.
    options: dict[str, Any]


def draw_questions(rng: random.Random, count: int) -> list[Question]:
    texts = [each.text for each in read_prompts(DEFAULT_PROMPTS)]
    questions = []
    for _ in range(count):
        rare = {
            "repetition_penalty": 1.2,
            "frequency_penalty": rng.uniform(-0.5, 1),
            "top_p": 0.9,
            "stop": rng.sample(["bd", "ag", "the end", "e.", "5"], 2),
            "regex": "[a-z ]{20,150}[0-9]",
            "logprobs": 2,
            "n": 2,
        }
        options = {name: value for name, value in rare.items() if rng.random() < 0.15}
        options |= {"temperature": rng.choice([0, 0.8, 0.8]), "seed": rng.getrandbits(64)}
        count = 3 if "n" not in options and rng.random() < 0.15 else 1
        options["max_tokens"] = rng.randint(30, 200) // count
        turns = [rng.choice(texts)[: rng.randint(8, 200)] for _ in range(count)]
        questions.append(Question(turns, options))
    return questions


@dataclass
class Traffic:
    addresses: Sequence[str]
    questions: Sequence[Question]
    answers: int = 0
    tokens: int = 0
    resumed: int = 0  # This many answers went on at another gateway after some of their tokens.
    failures: list[str] = field(default_factory=list)
    is_stopping: bool = False
    _expected: list[object] = field(default_factory=list)
    _waiting_since: dict[int, float] = field(default_factory=dict)
    _longest_wait: float = 0

    async def record_answers(self) -> None:
        """Records the expected answers, with plain decoding and before any fault."""
        async with AsyncClient(self.addresses) as client:
            asked = (
                self._ask(client, each, -1, num_speculative_tokens=0) for each in self.questions
            )
            self._expected = [_outcome(each) for each in await asyncio.gather(*asked)]
        self._waiting_since.clear()
        self._longest_wait = 0

    async def run_stream(self, number: int, rng: random.Random) -> None:
        async with AsyncClient(self.addresses) as client:
            while not self.is_stopping:
                index = rng.randrange(len(self.questions))
                self._waiting_since[number] = time.monotonic()
                try:
                    self._check(index, await self._ask(client, self.questions[index], number))
                except DraftwireError as error:
                    self.failures.append(f"{error.code.name}: {error}")
                    await asyncio.sleep(1)
        del self._waiting_since[number]

    async def take_longest_wait(self) -> float:
        """The longest wait for a token since the last call. Lets the current waits end first."""
        now = time.monotonic()
        while min(self._waiting_since.values()) < now:
            if time.monotonic() > now + 60:
                raise TimeoutError("a stream has had no token for a minute")
            await asyncio.sleep(0.02)
        longest, self._longest_wait = self._longest_wait, 0
        return longest

    def _check(self, index: int, streams: Sequence[AsyncStream]) -> None:
        if _outcome(streams) != self._expected[index]:
            self.failures.append(f"the answer changed: {self.questions[index]}")
        for choice in (choice for stream in streams for choice in stream.choices):
            counts = choice.finish.speculation
            self.answers += 1
            self.tokens += len(choice.token_ids)
            self.resumed += len(choice.token_ids) > counts.rounds + counts.emitted_draft_tokens

    async def _ask(
        self, client: AsyncClient, question: Question, number: int, **options: Any
    ) -> list[AsyncStream]:
        streams = []
        async with client.converse() as conversation:
            generate = conversation.generate if len(question.turns) > 1 else client.generate
            for turn in question.turns:
                streams.append(generate(turn, **question.options, **options))
                async for _ in streams[-1]:
                    now = time.monotonic()
                    waited = now - self._waiting_since.get(number, now)
                    self._longest_wait = max(self._longest_wait, waited)
                    self._waiting_since[number] = now
        return streams


def _outcome(streams: Sequence[AsyncStream]) -> object:
    return [
        (each.token_ids, each.text, each.logprobs, each.finish.reason, each.finish.usage)
        for stream in streams
        for each in stream.choices
    ]
