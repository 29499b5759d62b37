"""The default policy against the best fixed budget, on a seeded grid of simulated machines.

    python -m benchmarks.policy

Each figure is its speed over that budget's, from the first request on.
"""

import itertools

import click

from benchmarks.policy.drafters import DRAFTERS
from benchmarks.policy.machines import MACHINES, SPELLS
from benchmarks.policy.simulation import Cell, over_best_fixed

_REQUESTS = (1, 4, 8, 32)
_CASES = [
    *((name, "quiet") for name in DRAFTERS),
    ("good", "busy at first"),
    ("good", "busy later"),
]


@click.command(help=__doc__)
@click.option("--seed", default=0, show_default=True)
@click.option("--waves", type=click.IntRange(1), default=40, show_default=True)
def main(seed: int, waves: int) -> None:
    click.echo(
        f"{'machine':14}{'drafter':11}{'requests:':14}" + "".join(f"{n:6}" for n in _REQUESTS)
    )
    ratios = []
    for machine, (drafter, spell) in itertools.product(MACHINES, _CASES):
        cells = (
            Cell(MACHINES[machine], DRAFTERS[drafter], n, SPELLS[spell], seed) for n in _REQUESTS
        )
        ratios += (row := [over_best_fixed(cell, waves) for cell in cells])
        click.echo(f"{machine:14}{drafter:11}{spell:14}" + "".join(f"{each:6.2f}" for each in row))
    click.echo(f"lowest {min(ratios):.3f}, mean {sum(ratios) / len(ratios):.3f}")


if __name__ == "__main__":
    main()
