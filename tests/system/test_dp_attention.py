"""A target of four processes with data-parallel attention, behind a gateway that speculates."""

import psutil
import pytest
import torch

from draftwire_engine.parallel.processes import RankProcesses
from draftwire_target import parallel
from draftwire_target.verify.dp_attention import DpVerifier
from tests.support.checkpoints import random_family, save
from tests.support.engines import load
from tests.support.services import eventually, is_idle, scrape, target_info, wait_for_requests
from tests.support.workloads import outcome, plain_outcome

RANKS, CONTEXT = 4, 128  # A rank has room for two prompts, but not for their answers too.
USUAL = {"max_tokens": 18, "temperature": 1, "seed": 1}
EXTRAS = [{}, {"logprobs": 2, "echo": True}, {"regex": "[a-z ]{60}"}, {"presence_penalty": 1}, {}]


@pytest.fixture
def loads(monkeypatch):
    """For each pass, how many sequences each rank ran. It also ends the ranks."""
    loads, started, threads, run = [], [], torch.get_num_threads(), DpVerifier.verify

    def start(*arguments):
        started.append(RankProcesses(*arguments))
        return started[-1]

    def verify(verifier, segments):
        loads.append([sum(each.rank == rank for each in segments) for rank in range(RANKS)])
        return run(verifier, segments)

    monkeypatch.setattr(parallel, "RankProcesses", start)
    monkeypatch.setattr(DpVerifier, "verify", verify)
    yield loads
    for each in started:
        each.close()
    torch.set_num_threads(threads)


def test_text_is_that_of_a_lone_request_on_any_rank(loads, services, brake, tmp_path):
    model, others = save(random_family("deepseek"), tmp_path), set(psutil.Process().children())
    target = services.target(
        model,
        flags={"tensor_parallel_size": RANKS, "enable_dp_attention": True},
        max_model_len=CONTEXT,
        kv_cache_memory_bytes=load(model).kv_sizes.context_bytes(CONTEXT),
    )
    assert len(set(psutil.Process().children()) - others) == RANKS - 1
    assert target_info(target.address).exact
    client = services.gateway(target, services.draft(model), num_speculative_tokens=4)
    requests = [([3] * 9 + [4 + i] * (50 + i), USUAL | each) for i, each in enumerate(EXTRAS)]

    loads.clear()
    brake.engage()
    answers = [client.generate(prompt, **options) for prompt, options in requests]
    wait_for_requests(client, len(requests))
    brake.release()
    outcomes = [outcome(each.wait()) for each in answers]
    assert sum(each.finish.speculation.accepted_draft_tokens for each in answers) > 10
    assert [1, 1, 1, 2] in map(sorted, loads)
    assert scrape(client.url)[("vllm:num_preemptions_total",)]  # Of one of those two.

    plain = services.gateway(target)
    loads.clear()
    for ours, (prompt, options) in zip(outcomes, requests, strict=True):
        # With a salt it finds no cached prefix, and so runs on rank 0 while the others are idle.
        assert ours == plain_outcome(plain, prompt, options | {"cache_salt": f"{len(prompt)}"})
    assert {*map(tuple, loads)} == {(1, 0, 0, 0)}
    eventually(lambda: is_idle(target_info(target.address)))
