"""The base's weights, replaced while serving."""

import asyncio
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from draftwire import AsyncClient
from draftwire.worker.watchdog import Watchdog
from draftwire_engine.engine import Engine
from draftwire_gateway.fleet import fleet
from draftwire_gateway.fleet.model_state import ModelState
from tests.support.checkpoints import edit_tensors
from tests.support.heads import FIXTURES, TARGET
from tests.support.mtp import with_mtp
from tests.support.services import eventually, target_info, wait_for_requests
from tests.support.versions import SAMPLED, answer, ask, refusal, result


@pytest.fixture
def background():
    with ThreadPoolExecutor(2) as pool:
        yield pool.submit


@pytest.fixture
def model_states(monkeypatch):
    """Those of the gateways that the test starts."""
    states = []
    monkeypatch.setattr(fleet, "ModelState", lambda *x: states.append(ModelState(*x)) or states[-1])
    return states


def test_running_requests_finish_on_the_old_weights_and_later_ones_get_the_new(
    new_target, new_gateway, oracle, trained_oracle, files, brake, background, web, model_states
):
    targets = [new_target({"a": files.a}), new_target({"a": files.a})]
    one, other = new_gateway(targets), new_gateway(targets, max_num_seqs=1)
    brake.engage()
    old = [ask(one, n=3), ask(other, "a", n=3), ask(other), ask(other)]
    wait_for_requests(one, 1), wait_for_requests(other, 3)
    update = background(one.update_weights, files.trained, weight_version="step-1")
    eventually(lambda: [each.is_replacing for each in model_states] == [True, True])
    held = [ask(one), ask(other, "a")]
    assert web.get(f"{other.url}/health").status_code == 200
    assert not update.done()
    brake.release()
    update.result(60)
    expected = [answer(oracle, n=3), answer(oracle, "a", n=3), answer(oracle), answer(oracle)]
    assert list(map(result, old)) == expected
    assert list(map(result, held)) == [answer(trained_oracle), answer(trained_oracle, "a")]
    assert [(x.start.weight_version, x.finish.cached_tokens) for x in held] == [("step-1", 0)] * 2
    assert {target_info(each.address).numerics_id for each in targets} == {result(held[0])[0]}
    assert answer(oracle)[1] != answer(trained_oracle)[1]


def test_the_async_client_aborts_running_requests_for_new_weights(
    new_target, new_gateway, trained_oracle, files, brake
):
    client = new_gateway(new_target())
    brake.engage()
    running = ask(client)
    wait_for_requests(client, 1)

    async def change():
        async with AsyncClient(client.address) as aio:
            update = asyncio.create_task(aio.update_weights(files.trained, abort_all_requests=True))
            await asyncio.to_thread(refusal, "ABORTED", running.wait)
            brake.release()
            await update
            await aio.pause_generation("wait")
            assert (await aio.info()).paused
            for name in "ab":
                await aio.load_lora_adapter(name, getattr(files, name))
            await aio.unload_lora_adapter("b")
            await aio.reset_prefix_cache()
            await aio.resume_generation()

    asyncio.run(change())
    assert [each.name for each in client.info().lora_adapters] == ["a"]
    assert answer(client, "a") == answer(trained_oracle, "a")


def test_an_aborted_request_gets_the_tokens_that_its_interval_held(new_target, new_gateway, brake):
    client = new_gateway(new_target(), None)
    brake.engage()
    joined = client.generate("fox", stream_interval=1000, **SAMPLED)
    wait_for_requests(client, 1)
    later = client.generate("fox", **SAMPLED)
    wait_for_requests(client, 2)
    brake.allow(8)
    seen = [token for chunk in islice(later, 4) for token in chunk.token_ids]
    client.pause_generation()
    refusal("ABORTED", joined.wait)
    assert list(joined.token_ids[:4]) == seen


def test_a_bad_folder_harms_no_request(new_target, new_gateway, oracle, files, tmp_path, brake):
    path = shutil.copytree(files.trained, tmp_path / "cut") / "model.safetensors"
    huge = {"model.norm.weight": load_file(path)["model.norm.weight"].sign() * 3e38}
    path.write_bytes(path.read_bytes()[:-100])
    edit_tensors(shutil.copytree(files.trained, tmp_path / "huge"), huge)
    client = new_gateway(new_target(allowed=tmp_path), None, allowed=tmp_path)
    brake.engage()
    running = ask(client)
    wait_for_requests(client, 1)
    for folder, cause in {"none": "No such", "cut": "cut off", "huge": "overflow"}.items():
        update = partial(client.update_weights, tmp_path / folder, abort_all_requests=True)
        assert cause in refusal("INVALID_ARGUMENT", update)
    assert client.info().running_requests == 1
    brake.release()
    assert result(running) == answer(client) == answer(oracle)


def test_a_restarted_target_gets_the_weights_unless_their_files_changed(
    new_target, new_gateway, trained_oracle, files, tiny, tmp_path
):
    folder = shutil.copytree(files.trained, tmp_path / "latest")
    target = new_target(allowed=tmp_path)
    client = new_gateway(target, allowed=tmp_path, target_timeout=float("inf"))
    client.update_weights(folder)
    target.stop()
    waiting = ask(client)
    target = new_target(allowed=tmp_path, port=target.port)
    assert result(waiting) == answer(trained_oracle)
    assert answer(new_gateway(target)) == answer(trained_oracle)
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    target.stop()
    new_target(allowed=tmp_path, port=target.port)
    assert "have changed" in refusal("UNAVAILABLE", answer, client)
    client.update_weights(shutil.copytree(files.trained, tmp_path / "again"))
    assert answer(client) == answer(trained_oracle)


def test_a_long_load_is_no_hang(
    new_target, new_gateway, trained_oracle, files, monkeypatch, background, web
):
    loading, may_end, stage_model = threading.Event(), threading.Event(), Engine.stage_model
    steps = []

    def slowly(engine, folder):
        loading.set()
        assert may_end.wait(30)
        stage_model(engine, folder)

    monkeypatch.setattr(Engine, "stage_model", slowly)
    client = new_gateway(target := new_target(), target_timeout=0.1)
    monkeypatch.setattr(Watchdog, "start_step", lambda _: steps.append(1))
    update = background(client.update_weights, files.trained)
    assert loading.wait(30)
    held = ask(client)
    time.sleep(0.4)
    assert web.get(f"{client.url}/health").status_code == 200
    assert (steps, target_info(target.address).status.overdue_seconds) == ([], 0)
    may_end.set()
    update.result(60)
    assert result(held) == answer(trained_oracle)


def test_each_kind_of_pause(
    new_target, new_gateway, oracle, trained_oracle, files, brake, background
):
    target = new_target()
    client, other = new_gateway(target, None), new_gateway(target, None)
    brake.engage()
    running = ask(other)
    wait_for_requests(other, 1)
    client.pause_generation()
    refusal("ABORTED", running.wait)
    held = ask(client)
    other.resume_generation()
    eventually(lambda: client.info().running_requests)
    waiting = background(client.pause_generation, "wait")
    eventually(lambda: other.info().paused)
    assert not waiting.done()
    brake.release()
    waiting.result(60)
    assert result(held) == answer(oracle)

    client.resume_generation()
    brake.engage()
    kept = ask(client)
    eventually(lambda: client.info().running_requests)
    client.pause_generation("keep")
    brake.release()
    later = ask(client)
    time.sleep(0.3)
    eventually(lambda: client.info().waiting_requests == 1)
    assert client.info().running_requests == 1
    client.update_weights(files.trained)
    assert result(kept) == answer(oracle)
    assert (client.info().paused, client.info().running_requests) == (True, 0)
    client.resume_generation()
    assert result(later) == answer(trained_oracle)


@pytest.mark.usefixtures("full_size_passes")
@pytest.mark.parametrize("kind", ["mtp", "dflash-zlab"])
def test_a_head_drafts_for_new_weights_and_adapters_as_after_a_fresh_start(
    services, new_gateway, tmp_path, kind
):
    model = with_mtp("qwen3.5", tmp_path / "old") if kind == "mtp" else TARGET
    head = kind if kind == "mtp" else str(FIXTURES / kind)
    trained = str(shutil.copytree(model, tmp_path / "new"))
    tensors = load_file(f"{trained}/model.safetensors")
    changed = [x for x in tensors if any(part in x for part in ("embed_", "lm_head", "mtp.fc"))]
    edit_tensors(trained, {name: tensors[name].roll(1, 0) for name in changed})
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(
        tmp_path / "a"
    )
    allowed = {"allowed_weights_path": str(tmp_path)}

    def start(model):
        target = services.target(model, enable_lora=True, flags=allowed)
        draft = services.draft(head, target_model=model, **allowed)
        client = new_gateway(target, draft, allowed=tmp_path, num_speculative_tokens=5)
        client.load_lora_adapter("a", tmp_path / "a")
        return client

    def drafted(client):
        options = {"temperature": 2, "seed": 1, "max_tokens": 60, "ignore_eos": True}
        streams = [client.generate(range(3, 60), model=x, **options).wait() for x in ("", "a")]
        counts = [each.finish.speculation for each in streams]
        assert all(each.accepted_draft_tokens and not each.fallback_rounds for each in counts)
        return list(map(result, streams)), [list(each.acceptance_histogram) for each in counts]

    client = start(model)
    before = drafted(client)
    client.update_weights(trained)
    assert before != drafted(client) == drafted(start(trained))
