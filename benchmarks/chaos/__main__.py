"""Injects seeded faults into a cluster under load. Fails if an answer changes or anything leaks.

    python -m benchmarks.chaos

Two targets, two drafters and two gateways run as real processes. By default their models are a
tiny random one and a noisy copy of it, whose passes are padded to 20 and 3 ms.
"""

import asyncio
import random
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import click
from rich.console import Console
from rich.table import Column, Table

from benchmarks.chaos import network
from benchmarks.chaos.cluster import Cluster
from benchmarks.chaos.faults import NETWORK_FAULTS, PROCESS_FAULTS, Fault, draw_episodes, inject
from benchmarks.chaos.traffic import Traffic, draw_questions
from benchmarks.support.tiny_pair import add_tokenizer, write_tiny_pair
from draftwire_cli.flags import common as flags

Pauses = dict[str, list[float]]


async def run_episodes(
    cluster: Cluster, traffic: Traffic, episodes: Sequence[Sequence[Fault]], streams: int, seed: int
) -> Pauses:
    await traffic.record_answers()
    pauses: Pauses = defaultdict(list)
    async with asyncio.TaskGroup() as tasks:
        for number in range(streams):
            tasks.create_task(traffic.run_stream(number, random.Random(f"{seed} {number}")))
        await asyncio.sleep(1)
        await traffic.take_longest_wait()
        await asyncio.sleep(3)
        pauses["none"].append(await traffic.take_longest_wait())
        for faults in episodes:
            await asyncio.gather(*(asyncio.to_thread(inject, f, cluster.nodes) for f in faults))
            await asyncio.to_thread(cluster.wait_until_recovered)
            await asyncio.sleep(0.5)  # Lets requests reach the replica that has come back.
            name = f"{faults[0].role} {faults[0].kind}" if len(faults) == 1 else "several at once"
            pauses[name].append(await traffic.take_longest_wait())
            click.echo(f"{pauses[name][-1]:5.2f} s: {', '.join(map(str, faults))}", err=True)
        traffic.is_stopping = True
    return pauses


def as_table(pauses: Pauses) -> Table:
    headings = ("episodes", "median pause, s", "longest pause, s")
    table = Table("fault", *(Column(each, justify="right") for each in headings), box=None)
    for name, seconds in sorted(pauses.items()):
        figures = statistics.median(seconds), max(seconds)
        table.add_row(name, str(len(seconds)), *(f"{each:.2f}" for each in figures))
    return table


@click.command(help=__doc__)
@click.option("--faults", type=flags.POSITIVE, default=200, show_default=True)
@click.option("--streams", type=flags.POSITIVE, default=32, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--pair", nargs=2, metavar="TARGET DRAFT", help="Real checkpoints, or ngram.")
@click.option("--network/--no-network", "in_namespaces", default=True, help="Network faults too.")
@click.option("--logs", type=click.Path(file_okay=False, path_type=Path), help="Keep them here.")
def main(
    faults: int,
    streams: int,
    seed: int,
    pair: tuple[str, str] | None,
    in_namespaces: bool,
    logs: Path | None,
) -> None:
    if in_namespaces:
        if obstacle := network.obstacle():
            raise click.ClickException(f"{obstacle}; --no-network does without")
        network.isolate()
    rng = random.Random(seed)
    episodes = draw_episodes(rng, faults, PROCESS_FAULTS + NETWORK_FAULTS * in_namespaces)
    with ExitStack() as stack:
        if logs:
            logs.mkdir(parents=True, exist_ok=True)
        folder = Path(
            tempfile.mkdtemp(dir=logs)
            if logs
            else stack.enter_context(tempfile.TemporaryDirectory())
        )
        if not pair:
            pair = write_tiny_pair(folder)
            add_tokenizer(pair[0])
        cluster = Cluster(*pair, folder, stack, in_namespaces=in_namespaces)
        traffic = Traffic(cluster.addresses, draw_questions(rng, max(faults, 2 * streams)))
        pauses = asyncio.run(run_episodes(cluster, traffic, episodes, streams, seed))
        cluster.wait_until_idle()
        said = "".join(path.read_text() for path in folder.glob("*.log"))

    moved = sum(map(int, re.findall(r"with (\d+) requests unfinished", said)))
    Console().print(as_table(pauses))
    click.echo(f"{faults} faults, {traffic.answers} answers, {traffic.tokens} tokens")
    click.echo(f"{moved} moved to another target, {traffic.resumed} resumed by the client")
    if problems := traffic.failures + re.findall(r"Traceback.*?\n\S.*?\n", said, re.DOTALL):
        raise click.ClickException("\n".join([f"{len(problems)} problems", *problems[:20]]))
    click.echo("Every answer was the undisturbed one, and every gauge is idle.")


if __name__ == "__main__":
    main()
