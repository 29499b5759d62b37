"""Writes the model's own answers as JSON: a list of pairs of a prompt's and an answer's tokens."""

import json
from itertools import product
from pathlib import Path

import click
from serving import serving

from draftwire_cli.prompts import read_prompts

FORMS = (
    "Explain {} in simple words.",
    "Write a short story about {}.",
    "What is the history of {}?",
    "Give me five tips about {}.",
    "Write an email to a colleague about {}.",
    "What are the advantages and drawbacks of {}?",
    "Who first studied {}, and when?",
    "Make up a word problem about {} and solve it step by step.",
    "Write a Python function that has to do with {}.",
    "I know nothing about {}. Where should I start?",
)
TOPICS = """volcanoes, chess, baking bread, interest rates, the Roman Empire, vaccines, jazz,
electric cars, sorting algorithms, the Moon, gardening, football, democracy, photography, sleep,
railways, honey bees, databases, poetry, climate change, coffee, prime numbers, job interviews,
the printing press, earthquakes, learning Spanish, cinema, solar power, dogs, the stock market,
ancient Egypt, running, neural networks, rivers, friendship, taxes, painting, black holes, sailing,
nutrition, the internet, elections, bridges, genetics, travel in Japan, music theory, recycling,
probability, video games, the human heart, renting a flat, philosophy, aeroplanes, passwords,
the French Revolution, teaching children, oceans, advertising, geometry, small businesses"""


@click.command(help=__doc__)
@click.argument("model")
@click.argument("out", type=Path)
@click.option(
    "--prompts", type=Path, help="Answered greedily. Default: those to train on, sampled."
)
def main(model: str, out: Path, prompts: Path | None) -> None:
    pairs = product(FORMS, map(str.strip, TOPICS.split(",")))
    chats = [[{"role": "user", "content": form.format(topic)}] for form, topic in pairs]
    if prompts:
        chats = [each.messages for each in read_prompts(prompts)]
    options = {"max_tokens": 128, "temperature": 0 if prompts else 0.7}
    with serving(model, "--draft=none") as client:
        streams = [client.generate(chat, seed=seed, **options) for seed, chat in enumerate(chats)]
        answers = [(list(each.wait().start.prompt_token_ids), each.token_ids) for each in streams]
    out.write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
