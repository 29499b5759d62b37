"""Draws the JSON of race.py as an SVG: each server's speed in each group of prompts.

python -m benchmarks.plot race.json > docs/race.svg
"""

import json
from collections.abc import Iterator
from html import escape
from itertools import cycle
from typing import TextIO

import click

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
_WIDTH, _LEFT, _LONGEST_BAR, _BAR, _GAP, _TOP = 640, 130, 460, 16, 12, 56


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y + _BAR - 4:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{_BAR - 2}" fill="{colour}"/>'
    )


def draw(speeds: dict[str, dict[str, float | None]]) -> Iterator[str]:
    """`speeds` is by server, and then by group."""
    groups, colours = list(next(iter(speeds.values()))), dict(zip(speeds, cycle(_COLOURS)))
    scale = _LONGEST_BAR / max(speed or 0 for each in speeds.values() for speed in each.values())
    group_height = len(speeds) * _BAR + _GAP
    size = f'width="{_WIDTH}" height="{_TOP + len(groups) * group_height}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    yield f'<rect {size} fill="white"/>'
    yield _text(_LEFT, 6, "Tokens a second, after the first")
    for place, (name, colour) in enumerate(colours.items()):
        x = _LEFT + place * _LONGEST_BAR / len(speeds)
        yield _bar(x, 28, _BAR, colour) + _text(x + _BAR + 4, 28, name)
    for row, group in enumerate(groups):
        top = _TOP + row * group_height
        yield _text(_LEFT - 8, top + (len(speeds) - 1) * _BAR / 2, group, "end")
        for place, (name, colour) in enumerate(colours.items()):
            y, speed = top + place * _BAR, speeds[name][group] or 0
            yield _bar(_LEFT, y, speed * scale, colour)
            yield _text(_LEFT + speed * scale + 4, y, f"{speed:.1f}")
    yield "</svg>"


@click.command(help=__doc__)
@click.argument("race", type=click.File(encoding="utf-8-sig"))
def main(race: TextIO) -> None:
    speeds = {name: each["tokens_per_second_by_group"] for name, each in json.load(race).items()}
    click.echo("\n".join(draw(speeds)))


if __name__ == "__main__":
    main()
