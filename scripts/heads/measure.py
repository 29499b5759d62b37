"""Serves each trained head, as it is and with its taps shifted, and prints its tokens a round."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
from serving import serving

LAYER_IDS = {"eagle3": "eagle_aux_hidden_state_layer_ids", "dspark": "aux_hidden_state_layer_ids"}
BUDGETS = (1, 3, 15)
SHIFTS: dict[str, Callable[[int], int]] = {
    "taps one layer later": lambda layer: layer + 1,
    "taps half as deep": lambda layer: layer // 2,
}


def served(
    model: str, head: Path, answers: list[list[list[int]]], budgets: tuple[int, ...]
) -> dict[str, float]:
    fixed = f"--num-speculative-tokens={max(budgets)}", "--draft-timeout=30"
    figures = {}
    with serving(model, f"--draft={head}", *fixed) as client:
        for nodes in budgets:
            options = {"temperature": 0, "num_speculative_tokens": nodes}
            tokens = rounds = 0
            for prompt, answer in answers:
                stream = client.generate(prompt, max_tokens=len(answer), **options).wait()
                if stream.token_ids != answer:
                    raise click.ClickException("a head changed an answer")
                tokens += len(answer) - 1
                rounds += stream.finish.speculation.rounds - 1
            figures[f"{nodes} nodes"] = tokens / rounds
    return figures


def served_shifted(
    model: str, head: Path, key: str, shift: Callable[[int], int], answers: list[list[list[int]]]
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        shifted = Path(shutil.copytree(head, Path(scratch, head.name)))
        config = json.loads((shifted / "config.json").read_text())
        config[key] = [shift(layer) for layer in config[key]]
        (shifted / "config.json").write_text(json.dumps(config))
        return served(model, shifted, answers, (3,))


def report(label: str, figures: dict[str, float]) -> None:
    click.echo(f"{label}: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))


@click.command(help=__doc__)
@click.argument("model")
@click.argument("folder", type=Path)
def main(model: str, folder: Path) -> None:
    answers = json.loads((folder / "unseen.json").read_text())
    for name, key in LAYER_IDS.items():
        report(f"{name}, offline", json.loads((folder / name / "offline.json").read_text()))
        report(f"{name}, served", served(model, folder / name, answers, BUDGETS))
        for label, shift in SHIFTS.items():
            report(f"{name}, {label}", served_shifted(model, folder / name, key, shift, answers))


if __name__ == "__main__":
    main()
