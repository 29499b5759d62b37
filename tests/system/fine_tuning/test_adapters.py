"""LoRA adapters that PEFT saved, chosen by each request and changed while serving."""

import os
import shutil

import pytest

from draftwire.errors import StartupError
from draftwire.lora_modules import LoraModule
from draftwire_target import state
from tests.support import adapters
from tests.support.checkpoints import edit_json
from tests.support.engines import load
from tests.support.http import openai_client
from tests.support.services import eventually, scrape, target_info, wait_for_requests
from tests.support.versions import PROMPT, SAMPLED, answer, ask, refusal, result


def test_a_request_gets_the_logprobs_that_peft_computes(oracle, files):
    for name in "ab":
        echo = oracle.generate(adapters.PROMPT, model=name, prompt_logprobs=0, max_tokens=0).wait()
        expected = [files.logprobs[name][i, token] for i, token in enumerate(adapters.PROMPT[1:])]
        found = [each.token.logprob for each in echo.echo.logprobs[1:]]
        assert found == pytest.approx(list(map(float, expected)), abs=0.1)


@pytest.mark.parametrize("max_loras", [1, 2])
def test_more_adapters_than_slots_share_rounds_with_a_drafter(
    new_target, new_gateway, self_draft, oracle, files, brake, max_loras
):
    target = new_target({"a": files.a, "b": files.b, "c": files.c}, max_loras=max_loras)
    client = new_gateway(target, self_draft, num_speculative_tokens=4)
    requests = [(name, {}) for name in (None, "a", "b", "c")]
    requests += [("b", {"n": 2, "repetition_penalty": 1.3}), ("c", {"regex": "[a-z ]{60}"})]
    requests[-1][1]["ignore_eos"] = False
    brake.engage()
    streams = [ask(client, name, **options) for name, options in requests]
    wait_for_requests(client, len(streams))
    brake.release()
    found = list(map(result, streams))
    assert found == [answer(oracle, name, **options) for name, options in requests]
    assert len({str(each) for pair in found[:4] for each in pair}) == 8
    assert all(each.finish.speculation.proposed_draft_tokens for each in streams)


def test_the_cache_and_the_numerics_id_follow_contents(new_target, new_gateway, oracle, files):
    client = new_gateway(new_target({"x": files.a}))
    client.load_lora_adapter("twin", files.a)
    cached = [ask(client, name).wait().finish.cached_tokens for name in (None, "x", "twin")]
    assert (cached[:2], cached[2] > 0) == ([0, 0], True)
    assert "load_inplace" in refusal("INVALID_ARGUMENT", client.load_lora_adapter, "x", files.b)
    client.load_lora_adapter("x", files.b, load_inplace=True)
    replaced = ask(client, "x").wait()
    assert (replaced.finish.cached_tokens, replaced.start.model) == (0, "x")
    assert result(replaced) == answer(oracle, "b")
    listed = {each.name: each.numerics_id for each in client.info().lora_adapters}
    assert listed == {"x": replaced.start.numerics_id, "twin": answer(oracle, "a")[0]}


def test_running_and_queued_requests_keep_an_adapter_that_is_replaced_and_unloaded(
    new_target, new_gateway, oracle, files, monkeypatch
):
    monkeypatch.setattr(state, "KEEP_UNUSED_SECONDS", 0.5)
    target = new_target({"x": files.a, "y": files.b})
    client = new_gateway(target, max_num_seqs=1)
    long = {"max_tokens": 200, "n": 2}
    streams = [ask(client, "x", **long), ask(client, "y", **long)]
    for each in streams:
        each._take(next(each._call))  # This reads only the Start.
    client.pause_generation("keep")
    client.load_lora_adapter("x", files.c, load_inplace=True)
    client.unload_lora_adapter("y")
    client.load_lora_adapter("unused", files.c)
    assert client.info().waiting_requests
    client.resume_generation()
    assert list(map(result, streams)) == [answer(oracle, name, **long) for name in "ab"]
    assert answer(client, "x") == answer(oracle, "c")
    refusal("NOT_FOUND", answer, client, "y")
    eventually(lambda: len(target_info(target.address).held_adapters) == 1)


def test_resume_refuses_other_contents_but_a_conversation_outlives_them(
    services, new_target, new_gateway, oracle, files
):
    target = new_target({"x": files.a})
    first = new_gateway(target)
    stream = ask(first, "x").wait()
    with services.client(first.address).converse() as conversation:
        turn = conversation.generate(PROMPT, model="x", **SAMPLED).wait()
        first.load_lora_adapter("x", files.b, load_inplace=True)
        first.stop_gateway()
        second = new_gateway(target, port=first.port)
        following = conversation.generate([5], model="x", **SAMPLED).wait()
    whole = [*turn.start.prompt_token_ids, *turn.token_ids, 5]
    assert result(following) == result(oracle.generate(whole, model="b", **SAMPLED))
    broken = stream._resume_request()
    del broken.resume.answers[0].ids[3:]
    call = second._gateways.stubs[0].Generate(broken)
    assert call.code().name == "FAILED_PRECONDITION"


def test_every_replica_and_gateway_gets_an_adapter_and_a_restart_notices_other_files(
    new_target, new_gateway, oracle, files, tmp_path, brake
):
    for name in "ab":
        shutil.copytree(getattr(files, name), tmp_path / name)
    targets = [new_target(allowed=tmp_path), new_target(allowed=tmp_path)]
    one, other = (new_gateway(targets, allowed=tmp_path) for _ in range(2))
    one.load_lora_adapter("a", tmp_path / "a")
    other.load_lora_adapter("b", tmp_path / "b")
    assert [len(target_info(each.address).held_adapters) for each in targets] == [2, 2]
    assert answer(one, "b") == answer(oracle, "b")
    shutil.copytree(files.c, tmp_path / "b", dirs_exist_ok=True)
    brake.engage()
    stream = ask(other, "a")
    brake.allow(1)
    next(iter(stream))
    for each in targets:
        each.stop()
    brake.release()
    new_target(allowed=tmp_path, port=targets[0].port)
    assert result(stream) == answer(oracle, "a")
    assert "have changed" in refusal("FAILED_PRECONDITION", answer, one, "b")
    assert answer(one) == answer(oracle)
    one.load_lora_adapter("b", tmp_path / "b", load_inplace=True)
    assert answer(other, "b") == answer(oracle, "c")


def test_every_replica_reloads_an_adapter_of_the_start_from_the_same_folder(
    new_target, new_gateway, oracle, files, tmp_path
):
    folder = str(shutil.copytree(files.a, tmp_path / "x").resolve())
    targets = [new_target({"x": folder}, allowed=tmp_path) for _ in range(2)]
    client = new_gateway(targets, allowed=tmp_path)
    shutil.copytree(files.b, folder, dirs_exist_ok=True)
    client.load_lora_adapter("x", folder, load_inplace=True)
    assert not any(target_info(each.address).missing_adapters for each in targets)
    assert answer(client, "x") == answer(oracle, "b")


def test_preempted_requests_keep_their_adapters(new_target, new_gateway, oracle, tiny, files):
    room = {"max_model_len": 192, "kv_cache_memory_bytes": load(tiny).kv_sizes.context_bytes(192)}
    client = new_gateway(new_target({"a": files.a, "b": files.b}, **room))

    def answers(client):
        options = SAMPLED | {"max_tokens": 120, "timeout": 60}  # No two of them fit.
        streams = [client.generate([7] * 20, model=x, **options) for x in ("a", None, "b")]
        return list(map(result, streams))

    assert answers(client) == answers(oracle)
    assert scrape(client.url)[("vllm:num_preemptions_total",)]


def test_an_adapter_that_overflows_leaves_the_old_one(
    new_target, new_gateway, oracle, files, tmp_path
):
    edit_json(shutil.copytree(files.b, tmp_path / "b") / "adapter_config.json", lora_alpha=1e35)
    client = new_gateway(new_target({"x": files.a}, allowed=tmp_path), allowed=tmp_path)
    arguments = client.load_lora_adapter, "x", tmp_path / "b"
    assert "on a test prompt" in refusal("INVALID_ARGUMENT", *arguments, load_inplace=True)
    assert answer(client, "x") == answer(oracle, "a")


def test_no_path_leaves_the_allowed_folder(new_target, new_gateway, files, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    shutil.copytree(files.a, tmp_path / "allowed-too")
    (allowed / "link").symlink_to(files.a)
    shutil.copytree(files.a, allowed / "inner")
    (weights := allowed / "inner/adapter_model.safetensors").unlink()
    weights.symlink_to(f"{files.a}/{weights.name}")
    target = new_target(allowed=allowed)
    strict, lax = new_gateway(target, allowed=allowed), new_gateway(target, allowed="/")
    paths = [files.a, "org/name", tmp_path / "allowed-too", allowed / "../allowed-too"]
    for client in (strict, lax):  # Behind the second, only the target checks.
        for path in (*paths, allowed / "link", allowed / "inner"):
            assert "outside" in refusal("INVALID_ARGUMENT", client.load_lora_adapter, "x", path)
            assert "outside" in refusal("INVALID_ARGUMENT", client.update_weights, path)
    (allowed / "pipe").mkdir()
    os.mkfifo(allowed / "pipe/adapter_config.json")
    cut = shutil.copytree(files.a, allowed / "cut") / weights.name
    cut.write_bytes(cut.read_bytes()[:-9])
    for name, cause in {
        "pipe": "plain file",
        "none": "No such",
        "cut": "cut",
        "\0": "path",
    }.items():
        assert cause in refusal("INVALID_ARGUMENT", strict.load_lora_adapter, "x", allowed / name)
    assert not strict.info().lora_adapters


def test_each_http_api_chooses_by_model(oracle, web, tiny, files):
    cards = [(x.id, x.root, x.parent) for x in openai_client(oracle).models.list()]
    assert cards[:2] == [(tiny, tiny, None), ("a", files.a, tiny)]
    chat = {"messages": [{"role": "user", "content": "fox"}], "max_tokens": 4}
    bodies = {
        "completions": {"prompt": "fox"},
        "chat/completions": chat,
        "messages": chat,
        "responses": {"input": "fox", "max_output_tokens": 16},
    }
    numerics_id = answer(oracle, "b")[0]
    for path, body in bodies.items():
        reply = web.post(f"{oracle.url}/v1/{path}", json=body | {"model": "b"}).json()
        assert (reply["model"], reply["metrics"]["draftwire"]["numerics_id"]) == ("b", numerics_id)
        assert web.post(f"{oracle.url}/v1/{path}", json=body | {"model": "d"}).status_code == 404


def test_an_adapter_with_the_served_name_is_the_model(new_target, new_gateway, oracle, tiny, files):
    client = new_gateway(new_target({tiny: files.a}))
    assert answer(client) == answer(oracle, "a")
    assert client.info().numerics_id == answer(oracle, "a")[0]
    refusal("INVALID_ARGUMENT", client.unload_lora_adapter, tiny)


def test_adapters_need_enable_lora(services, tiny, files, new_gateway):
    with pytest.raises(StartupError, match="needs --enable-lora"):
        services.target(tiny, flags={"lora_modules": [LoraModule("a", files.a)]})
    client = new_gateway(services.target(tiny, flags={"allowed_weights_path": files.root}))
    assert "--enable-lora" in refusal("INVALID_ARGUMENT", client.load_lora_adapter, "a", files.a)
