"""Sends a gateway several requests at once, and says where their rounds' time went."""

import asyncio
import random
import secrets
import statistics
from dataclasses import dataclass

from draftwire import AsyncClient
from draftwire.v1 import gateway_pb2
from draftwire_cli.timing import Stopwatch


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    answer_tokens: int
    vocab_size: int
    temperature: float = 0
    top_p: float = 1

    def prompts(self, count: int) -> list[list[int]]:
        rng = random.Random(0)
        return [rng.choices(range(self.vocab_size), k=self.prompt_tokens) for _ in range(count)]


@dataclass(frozen=True)
class Rounds:
    """Means over the requests, for the rounds after each one's first token."""

    tokens_per_second: float  # Summed over the requests.
    tokens_per_round: float
    nodes_per_round: float  # The root counts.
    median_round_ms: float  # Unlike the means, it leaves out the rounds that hold other prompts.
    round_ms: float
    draft_ms: float
    verify_ms: float
    gateway_and_wire_ms: float
    share_on_graphs: float
    share_fallen_back: float


async def measure(address: str, workload: Workload, requests: int) -> Rounds:
    gaps: list[float] = []
    async with AsyncClient(address) as client:

        async def ask(
            prompt: list[int], tokens: int, salt: str
        ) -> tuple[Stopwatch, gateway_pb2.Finish]:
            stopwatch = Stopwatch()
            stream = client.generate(
                prompt,
                max_tokens=tokens,
                temperature=workload.temperature,
                top_p=workload.top_p,
                seed=prompt[0],
                cache_salt=salt,
            )
            async for chunk in stream:
                before = stopwatch.decode_seconds
                stopwatch.count(len(chunk.token_ids))
                if stopwatch.decode_tokens:
                    gaps.append(stopwatch.decode_seconds - before)
            return stopwatch, stream.finish

        prompts = workload.prompts(requests)
        salt = secrets.token_hex(8)  # A new salt keeps earlier answers from being drafted from.
        await asyncio.gather(*(ask(prompt, 8, "warm-up") for prompt in prompts))
        await asyncio.gather(*(ask(prompt, 1, salt) for prompt in prompts))  # Fills the cache.
        gaps.clear()
        answers = await asyncio.gather(*(ask(p, workload.answer_tokens, salt) for p in prompts))

    watches = [watch for watch, _ in answers]
    counts = [finish.speculation for _, finish in answers]
    rounds = sum(each.rounds - 1 for each in counts)
    whole = sum(watch.decode_seconds for watch in watches)
    draft = sum(each.draft_seconds for each in counts)
    verify = sum(each.verify_seconds for each in counts)
    return Rounds(
        tokens_per_second=sum(w.decode_tokens for w in watches) / (whole / requests),
        tokens_per_round=sum(watch.decode_tokens for watch in watches) / rounds,
        nodes_per_round=1 + sum(each.proposed_draft_tokens for each in counts) / rounds,
        median_round_ms=statistics.median(gaps) * 1e3,
        round_ms=whole / rounds * 1e3,
        draft_ms=draft / rounds * 1e3,
        verify_ms=verify / rounds * 1e3,
        gateway_and_wire_ms=(whole - draft - verify) / rounds * 1e3,
        share_on_graphs=statistics.mean(each.graph_rounds / each.rounds for each in counts),
        share_fallen_back=sum(sum(each.fallback_rounds.values()) for each in counts) / rounds,
    )
