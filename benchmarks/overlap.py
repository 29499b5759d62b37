"""What overlap gains when the target and the drafter each have a core to themselves.

    python -m benchmarks.overlap

The services are the real ones. By default their models are a tiny random one and a blurred copy,
whose passes are padded to the given times. With --pair they are real, and so are their times.
"""

import asyncio
import os
import random
import tempfile
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import click
import torch
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Column, Table
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.paced import delayed, paced_worker
from draftwire import AsyncClient
from draftwire_cli import flags, services
from draftwire_cli.child import Child, wait_until_ready
from draftwire_cli.prompts import DEFAULT_PROMPTS, read_prompts
from draftwire_cli.timing import Stopwatch

# The copy is then as sure, and as often right (71%), as SmolLM2-135M is for 1.7B.
_SPREAD, _BLUR = 0.8, 0.021
_TEMPERATURE = 0.8  # A random model's greedy text is a loop, which is too easy to guess.


@dataclass
class Tally:
    tokens: int = 0
    rounds: int = 0
    seconds: float = 0.0


def write_tiny_pair(folder: Path) -> tuple[str, str]:
    shape: dict[str, Any] = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": _SPREAD}
    torch.manual_seed(0)
    model: Any = LlamaForCausalLM(LlamaConfig(**shape, bos_token_id=None, eos_token_id=None))
    model.requires_grad_(False).save_pretrained(folder / "target")
    for weight in model.parameters():
        weight += torch.randn_like(weight) * _BLUR
    model.save_pretrained(folder / "draft")
    return str(folder / "target"), str(folder / "draft")


async def hit_rate(gateway: Child) -> float | None:
    async with aiohttp.ClientSession() as session, session.get(f"{gateway.url}/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    counts = {
        sample.labels["outcome"]: sample.value
        for family in families
        for sample in family.samples
        if sample.name == "draftwire_drafted_ahead_total"
    }
    return counts["hit"] / total if (total := sum(counts.values())) else None


async def compare(
    target: str, draft: str, link_seconds: float, waves: list[list[Any]], max_tokens: int
) -> Table:
    """Each wave is the prompts that are sent at once. The first one only warms up."""
    async with AsyncExitStack() as stack:
        draft = stack.enter_context(delayed(draft, link_seconds))
        values = {"target_addresses": target, "draft_addresses": draft, "port": 0, "grpc_port": 0}
        gateways = [Child(services.gateway, None, values | {"overlap": on}) for on in (False, True)]
        for gateway in gateways:
            stack.push_async_callback(asyncio.to_thread, gateway.stop)
        await asyncio.to_thread(wait_until_ready, gateways)
        clients = [await stack.enter_async_context(AsyncClient(each.address)) for each in gateways]

        tallies = [Tally(), Tally()]
        for index, wave in enumerate(waves):
            texts = []
            for client, tally in zip(clients, tallies, strict=True):
                answers = [_answer(client, prompt, max_tokens) for prompt in wave]
                results = await asyncio.gather(*answers)
                texts.append([token_ids for token_ids, _, _ in results])
                for token_ids, rounds, seconds in results if index else ():
                    tally.tokens += len(token_ids) - 1
                    tally.rounds += rounds - 1
                    tally.seconds += seconds / len(wave)
            if texts[0] != texts[1]:
                raise click.ClickException("overlap changed an answer")
        return _as_table(tallies, [await hit_rate(each) for each in gateways])


async def _answer(
    client: AsyncClient, prompt: Any, max_tokens: int
) -> tuple[list[int], int, float]:
    """Its tokens, its rounds, and the seconds after its first token."""
    stream = client.generate(prompt, max_tokens=max_tokens, temperature=_TEMPERATURE, seed=0)
    stopwatch = Stopwatch()
    async for chunk in stream:
        stopwatch.count(len(chunk.token_ids))
    return stream.token_ids, stream.finish.speculation.rounds, stopwatch.decode_seconds


def _as_table(tallies: list[Tally], hit_rates: list[float | None]) -> Table:
    headings = ("tokens/s", "tokens a round", "hit rate", "gain")
    table = Table("overlap", *(Column(each, justify="right") for each in headings), box=None)
    speeds = [each.tokens / each.seconds for each in tallies]
    for name, tally, speed, hits in zip(("off", "on"), tallies, speeds, hit_rates, strict=True):
        figures = speed, tally.tokens / tally.rounds, hits, speed / speeds[0]
        table.add_row(name, *("" if each is None else f"{each:.2f}" for each in figures))
    return table


@click.command(help=__doc__)
@click.option("--pair", nargs=2, metavar="TARGET DRAFT", help="Real checkpoints.")
@click.option("--target-ms", type=flags.Number(0, 1e4), default=20, show_default=True)
@click.option("--draft-ms", type=flags.Number(0, 1e4), default=3, show_default=True)
@click.option("--link-ms", type=flags.Number(0, 1e4), default=5, help="There and back.")
@click.option("--concurrency", type=flags.POSITIVE, default=1, show_default=True)
@click.option("--waves", type=flags.POSITIVE, default=11, help="After one to warm up.")
@click.option("--max-tokens", type=click.IntRange(8), default=256, show_default=True)
def main(
    pair: tuple[str, str] | None,
    target_ms: float,
    draft_ms: float,
    link_ms: float,
    concurrency: int,
    waves: int,
    max_tokens: int,
) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise click.ClickException("it takes two cores")
    texts = [each.messages for each in read_prompts(DEFAULT_PROMPTS)]
    prompts = [
        texts[index % len(texts)] if pair else random.Random(index).choices(range(512), k=100)
        for index in range((1 + waves) * concurrency)
    ]
    with ExitStack() as stack:
        models = pair or write_tiny_pair(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        target = stack.enter_context(paced_worker("target", models[0], cores[0], target_ms / 1e3))
        draft = stack.enter_context(paced_worker("draft", models[1], cores[1], draft_ms / 1e3))
        sent = [prompts[start:][:concurrency] for start in range(0, len(prompts), concurrency)]
        Console().print(asyncio.run(compare(target, draft, link_ms / 1e3, sent, max_tokens)))


if __name__ == "__main__":
    main()
