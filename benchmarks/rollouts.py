"""Rollout tokens a second for groups of 8, beside TRL's own generation with transformers.

    python -m benchmarks.rollouts MODEL [--groups 1 --groups 8] [--tokens 32] [--draft none]

Both sides sample the same chats at temperature 1, with a LoRA adapter on every projection, and take
turns. Each turn has a new adapter, as a step of training does, so nothing is cached. Our time
includes saving and loading it, and the logprobs. transformers runs in float32 and in bfloat16, and
the quicker of the two is compared.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from draftwire import LLM

_GROUP_SIZE = 8
_DTYPES = ("float32", "bfloat16")
_TOPICS = ("tides", "yeast", "magnets", "glaciers", "vaccines", "rainbows", "bees", "batteries")

Chat = list[dict[str, str]]
Side = Callable[[list[Chat]], int]  # It returns how many tokens it sampled.


def chat_about(topic: str) -> Chat:
    return [{"role": "user", "content": f"Explain to a child how {topic} work."}]


def new_trainer(model: str, dtype: str, tokens: int, folder: str) -> Any:
    config = GRPOConfig(
        output_dir=folder,
        num_generations=_GROUP_SIZE,
        max_completion_length=tokens,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,  # The weights have the dtype already, and autocast would only add casts.
        model_init_kwargs={"dtype": dtype},
        activation_checkpointing=False,
        pad_to_multiple_of=None,
    )
    return GRPOTrainer(
        model=model,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": chat_about(_TOPICS[0])}]),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"),
    )


@torch.no_grad()
def imitate_a_step(trainer: Any, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for name, weight in trainer.model.named_parameters():
        if "lora_B" in name:
            weight.copy_(torch.randn(weight.shape, generator=generator) / 1000)


def sample_with_trl(trainer: Any, chats: list[Chat]) -> int:
    """GRPOTrainer makes these two calls in each step. It has no public way to only sample."""
    prompt_ids, images = trainer._tokenize_prompts([c for c in chats for _ in range(_GROUP_SIZE)])
    return sum(map(len, trainer._generate_single_turn(prompt_ids, images, _GROUP_SIZE)[0]))


def sample_with_draftwire(llm: LLM, trainer: Any, chats: list[Chat]) -> int:
    adapter = Path(trainer.args.output_dir, "policy")
    trainer.model.save_pretrained(adapter, save_embedding_layers=False)
    llm.load_lora_adapter("policy", adapter, load_inplace=True)
    groups = llm.generate(
        chats,
        progress=False,
        model="policy",
        n=_GROUP_SIZE,
        max_tokens=trainer.max_completion_length,
        logprobs=0,
        temperature=1,
        top_k=0,
        top_p=1,
        min_p=0,
        repetition_penalty=1,
    )
    return sum(len(answer.token_ids) for group in groups for answer in group.choices)


def rate_of(side: Side, chats: list[Chat]) -> float:
    started = time.perf_counter()
    return side(chats) / (time.perf_counter() - started)


@click.command(help=__doc__)
@click.argument("model")
@click.option("--groups", "sizes", type=click.IntRange(1, 8), multiple=True, default=(1, 4))
@click.option("--tokens", type=click.IntRange(1), default=32, help="Most in one answer.")
@click.option("--turns", type=click.IntRange(1), default=2)
@click.option("--draft", default="auto")
def main(model: str, sizes: tuple[int, ...], tokens: int, turns: int, draft: str) -> None:
    with (
        TemporaryDirectory() as folder,
        LLM(model, draft=draft, enable_lora=True, allowed_weights_path=folder, seed=0) as llm,
    ):
        trainers = {dtype: new_trainer(model, dtype, tokens, folder) for dtype in _DTYPES}
        sides: dict[str, Side] = {x: partial(sample_with_trl, trainers[x]) for x in _DTYPES}
        sides["draftwire"] = partial(sample_with_draftwire, llm, trainers["float32"])
        steps = count()

        def take_turn(groups: int) -> dict[str, float]:
            step, chats = next(steps), [*map(chat_about, _TOPICS[:groups])]
            for trainer in trainers.values():
                imitate_a_step(trainer, step)
            return {name: rate_of(side, chats) for name, side in sides.items()}

        # The first turn warms up, and drops a dtype that this machine has no instructions for.
        first = take_turn(1)
        for dtype in _DTYPES:
            if first[dtype] < max(first[x] for x in _DTYPES) / 2:
                del sides[dtype], trainers[dtype]
        for groups in sizes:
            each = [take_turn(groups) for _ in range(turns)]
            rates = {name: statistics.median(turn[name] for turn in each) for name in sides}
            ours, best = rates.pop("draftwire"), max(rates, key=rates.__getitem__)
            click.echo(
                f"{groups} x {_GROUP_SIZE} rollouts: draftwire {ours:.0f} tokens/s, "
                f"TRL with transformers in {best} {rates[best]:.0f}, {ours / rates[best]:.2f}x"
            )


if __name__ == "__main__":
    main()
