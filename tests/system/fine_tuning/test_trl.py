"""TRL trains against a running server: through the example, and through its own client."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_client, vllm_generation

from examples import grpo
from tests.support.services import scrape

pytestmark = pytest.mark.filterwarnings("ignore:You are using `rollout_func`")


def letters(completions, **_):
    """The tiny model never names a colour, so the example's reward would teach it nothing."""
    return [float(sum(map(str.isalpha, message["content"]))) for [message] in completions]


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def without_vllm(monkeypatch):
    """TRL demands vLLM in server mode too, but uses none of it for an adapter."""
    for module in (vllm_client, vllm_generation):
        monkeypatch.setattr(module, "is_vllm_available", lambda min_version=None: not min_version)


def test_the_example_rewards_the_right_colour_alone():
    answers = ["Red.", "The hat is red.", "Blue.", "Bored.", ""]
    completions = [[{"role": "assistant", "content": each}] for each in answers]
    assert grpo.brevity(completions, ["red"] * 5) == [1, 0.25, 0, 0, 0]


def test_the_example_samples_its_newest_adapter_and_repeats_with_a_drafter(
    new_target, new_gateway, self_draft, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(grpo, "brevity", letters)
    target = new_target(allowed=tmp_path)
    plain = new_gateway(target, None, tmp_path)
    drafted = new_gateway(target, self_draft, tmp_path, num_speculative_tokens=3)
    logs = []
    for client in (plain, drafted):
        folder = tmp_path / str(client.port)
        arguments = [str(folder), "--address", client.address, "--steps", "2"]
        grpo.main(arguments, standalone_mode=False)
        logs.append((folder / "rollouts.jsonl").read_text().splitlines())
    assert logs[0] == logs[1]
    assert scrape(drafted.url)[("vllm:spec_decode_num_accepted_tokens_total",)]

    _, last = map(json.loads, logs[0])
    prompt, answer = last["prompt_ids"][-1], last["completion_ids"][-1]
    base = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    policy = PeftModel.from_pretrained(base, folder / grpo.POLICY)

    def error():
        logits = policy(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :]
        expected = logits.log_softmax(1)[range(len(answer)), answer]
        return (expected - torch.tensor(last["logprobs"][-1])).abs().max()

    assert error() < 0.02
    with policy.disable_adapter():
        assert error() > 0.05


@pytest.mark.usefixtures("without_vllm")
def test_trls_server_mode_gets_the_logprobs_that_it_computes_itself(
    new_target, new_gateway, tiny, tmp_path
):
    target = new_target(allowed=tmp_path, max_loras=2)
    client = new_gateway(target, allowed=tmp_path, logprobs_mode="processed_logprobs")
    config = GRPOConfig(
        output_dir=str(tmp_path),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=client.url,
        temperature=0.8,
        max_steps=2,
        learning_rate=1e-2,
        num_generations=4,
        max_completion_length=6,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        save_strategy="no",
    )
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    trainer = GRPOTrainer(tiny, letters, config, grpo.questions(), peft_config=lora)
    trainer.train()
    *steps, _ = trainer.state.log_history
    assert [each["sampling/sampling_logp_difference/max"] < 0.02 for each in steps] == [True] * 2
    assert steps[0]["grad_norm"]
    assert [each.name for each in client.info().lora_adapters] == ["trl-policy-v2"]

    trl_client, chat = trainer.vllm_generation.vllm_client, grpo.questions()[0]["prompt"]
    sampled = trl_client.chat([chat], max_tokens=3)
    [prompt], [answer], [logprobs] = (
        sampled[x] for x in ("prompt_ids", "completion_ids", "logprobs")
    )
    scored = trl_client.get_sequence_logprobs([prompt + answer], [len(prompt)], top_logprobs=2)
    assert scored["actual_logprobs"] == [logprobs]
