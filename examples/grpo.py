"""Trains a LoRA adapter with TRL's GRPOTrainer on a CPU. A draftwire server makes the rollouts.

    pip install -e '.[examples]'
    mkdir runs
    draftwire serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-lora --allowed-weights-path runs
    python examples/grpo.py runs/first

The model learns to answer a question about a colour with the colour alone. The folder gets the
adapter and each step's rollouts, which are the same in every run with the same seed.
"""

import json
import random
import re
from itertools import product
from pathlib import Path
from typing import Any

import click
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from draftwire import Client

THINGS = ("hat", "car", "door", "cup", "boat", "coat", "kite", "bike")
COLOURS = ("red", "blue", "green", "yellow", "black", "white", "pink", "brown")
GROUP_SIZE, GROUPS_PER_STEP = 8, 2
POLICY = "policy"


def questions() -> Dataset:
    return Dataset.from_list(
        [
            {
                "prompt": [
                    {"role": "system", "content": "Be brief."},
                    {"role": "user", "content": f"Ann has a {colour} {thing}. What colour is it?"},
                ],
                "colour": colour,
            }
            for thing, colour in product(THINGS, COLOURS)
        ]
    )


def brevity(completions: list[Any], colour: list[str], **_: Any) -> list[float]:
    """The right colour alone scores 1, in a sentence of four words 1/4, and without it 0."""
    answers = [re.findall(r"\w+", message["content"].lower()) for [message] in completions]
    return [
        1 / len(words) if right in words else 0.0
        for words, right in zip(answers, colour, strict=True)
    ]


class Rollouts:
    """TRL's `rollout_func`. It gives the server the current adapter, and samples from that."""

    def __init__(self, client: Client, folder: Path, seed: int) -> None:
        self._client, self._seeds = client, random.Random(seed)
        self._adapter, self._log = folder / POLICY, folder / "rollouts.jsonl"

    def __call__(self, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
        trainer.model.save_pretrained(self._adapter, save_embedding_layers=False)
        self._client.load_lora_adapter(POLICY, self._adapter, load_inplace=True)
        # TRL repeats each prompt once for each answer in its group.
        groups = [
            self._client.generate(
                prompt,
                model=POLICY,
                n=GROUP_SIZE,
                seed=self._seeds.getrandbits(63),
                max_tokens=trainer.max_completion_length,
                logprobs=0,
                # The model's generation config must not change the trainer's distribution.
                temperature=trainer.temperature,
                top_k=0,
                top_p=1,
                min_p=0,
                repetition_penalty=1,
            )
            for prompt in prompts[::GROUP_SIZE]
        ]
        answers = [(group, answer) for group in groups for answer in group.wait().choices]
        rollouts = {
            "prompt_ids": [[*group.start.prompt_token_ids] for group, _ in answers],
            "completion_ids": [answer.token_ids for _, answer in answers],
            "logprobs": [[each.token.logprob for each in answer.logprobs] for _, answer in answers],
        }
        with self._log.open("a" if trainer.state.global_step else "w") as log:
            print(json.dumps(rollouts | {"texts": [each.text for _, each in answers]}), file=log)
        return rollouts


class PrintReward(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, **event: Any) -> None:
        if (reward := event["logs"].get("reward")) is not None:
            click.echo(f"step {state.global_step}: reward {reward:.2f}")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option("--address", default="127.0.0.1:50051", help="The server's gRPC address.")
@click.option("--steps", type=click.IntRange(1), default=8)
@click.option("--seed", type=click.IntRange(0), default=0)
def main(folder: Path, address: str, steps: int, seed: int) -> None:
    set_seed(seed)  # The adapter's first weights are random.
    config = GRPOConfig(
        output_dir=str(folder),
        seed=seed,
        max_steps=steps,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE * GROUPS_PER_STEP,
        max_completion_length=12,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
    )
    with Client(address) as client:
        trainer = GRPOTrainer(
            model=client.info().model,
            args=config,
            train_dataset=questions(),
            reward_funcs=brevity,
            rollout_func=Rollouts(client, folder, seed),
            peft_config=LoraConfig(
                task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"
            ),
            callbacks=[PrintReward()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
