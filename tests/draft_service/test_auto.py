"""What `auto` chooses, through the hub's own client and a small hub on loopback."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForCausalLM

from draftwire_draft.auto import choose_draft, load_chosen_draft
from draftwire_draft.target_probe import probe_target
from draftwire_engine.options import EngineOptions
from tests.support.processes import free_port

COMMIT = "1" * 40
SMOL, LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct", "meta-llama/Llama-3.2-1B-Instruct"
QWEN_2, QWEN_3 = "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen3-0.6B"
CODER, GEMMA = "Qwen/Qwen2.5-Coder-0.5B-Instruct", "google/gemma-4-31B-it-assistant"
GEMMA_3 = "google/gemma-3-270m-it"


def shape(kind, vocab, hidden, width, layers, heads, kv_heads, **more):
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": width}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": kind, "num_hidden_layers": layers, **sizes, **attention, **more}


SMOL_1700M = shape("llama", 49152, 2048, 8192, 24, 32, 32)
SMOL_360M = shape("llama", 49152, 960, 2560, 32, 15, 5)
LLAMA_8B = shape("llama", 128256, 4096, 14336, 32, 32, 8)
QWEN_7B = shape("qwen2", 152064, 3584, 18944, 28, 28, 4)
QWEN_30B_A3B = shape("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, head_dim=128) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
GEMMA_31B = {
    "model_type": "gemma4",
    "text_config": shape("gemma4_text", 262144, 5376, 21504, 60, 32, 16, head_dim=256),
}
# As published, it leaves out the vocabulary's size and the heads.
GEMMA_3_4B = {
    "model_type": "gemma3",
    "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34},
}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.asked.append(path := self.path.partition("?")[0])
        owner, name, action, _, *file = path.removeprefix("/api/models")[1:].split("/")
        files, status, headers, body = self.server.models.get(f"{owner}/{name}"), 200, {}, b""
        if not isinstance(files, dict):
            status, headers = 401, {"x-error-code": files or "RepoNotFound"}
        elif action == "tree":
            entries = (
                {"type": "file", "path": k, "size": len(v), "oid": k} for k, v in files.items()
            )
            body = json.dumps(list(entries)).encode()
        else:
            body = files[file[0]]
            headers = {"x-repo-commit": COMMIT, "etag": hashlib.sha1(body).hexdigest()}
        self.send_response(status)
        for key, value in (headers | {"content-length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    def move_to(port):
        monkeypatch.setattr(constants, "ENDPOINT", url := f"http://127.0.0.1:{port}")
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    def cache(name, source=None):
        repository = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text(COMMIT)
        (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
        (snapshot / "config.json").touch()
        (snapshot / "model.safetensors").touch()
        return shutil.copytree(source, snapshot, dirs_exist_ok=True) if source else snapshot

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.asked = {}, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        move_to(server.server_port)
        yield SimpleNamespace(
            models=server.models, asked=server.asked, cache=cache, move_to=move_to
        )
        server.shutdown()


@pytest.fixture
def folder(tmp_path):
    def folder(fields, name="model"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(fields))
        return str(tmp_path / name)

    return folder


def choose(model, device="cpu", **options):
    return choose_draft(model, EngineOptions(**options), device).name


@pytest.mark.parametrize(
    ("fields", "options", "expected"),
    [
        (SMOL_1700M, {}, SMOL),
        (SMOL_1700M, {"quantization": "int4"}, SMOL),
        (SMOL_1700M, {"load_format": "dummy"}, "ngram"),
        (SMOL_1700M | AWQ, {"device": "cuda"}, "ngram"),
        (SMOL_360M, {}, "ngram"),
        (shape("llama", 49152, 576, 1536, 30, 9, 3), {}, "ngram"),
        (shape("granite", 49159, 2048, 8192, 40, 32, 8), {}, SMOL),
        (LLAMA_8B, {}, LLAMA),
        (LLAMA_8B | AWQ, {}, SMOL),
        (QWEN_7B, {}, QWEN_2),
        (QWEN_30B_A3B, {}, QWEN_3),
        (QWEN_30B_A3B | AWQ, {}, SMOL),
        (GEMMA_31B, {}, GEMMA),
        (GEMMA_3_4B, {}, GEMMA_3),
        (shape("gemma3_text", 262144, 640, 2048, 18, 4, 1, head_dim=256), {}, "ngram"),
        (shape("smollm3", 128256, 2048, 11008, 36, 16, 4), {}, SMOL),
        (shape("phi3", 200064, 3072, 8192, 32, 24, 8), {}, SMOL),
        ({}, {}, "ngram"),
    ],
)
def test_the_best_draft_that_pays_is_chosen(hub, folder, fields, options, expected, caplog):
    for name in (SMOL, LLAMA, QWEN_2, QWEN_3, CODER, GEMMA, GEMMA_3):
        hub.cache(name)
    caplog.set_level("WARNING", "draftwire_draft")
    assert choose(folder(fields), **options) == expected
    assert not caplog.records
    assert not hub.asked


def test_a_coder_gets_a_coder(hub, folder):
    hub.cache(CODER)
    assert choose(folder(QWEN_7B, "Qwen2.5-Coder-7B")) == CODER


@pytest.mark.parametrize("fields", [LLAMA_8B, QWEN_30B_A3B])
def test_a_pass_reads_what_transformers_holds_less_the_idle_weights(folder, fields):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))
    read = sum(
        each.numel() * (8 / 128 if ".experts." in name else 1)
        for name, each in model.named_parameters()
        if "embed_tokens" not in name
    )
    facts = probe_target(folder(fields), EngineOptions())
    assert facts.pass_bytes == pytest.approx(2 * read, rel=0.01)


def test_decilm_is_sized_by_its_blocks(folder):
    def size(name, fields):
        return probe_target(folder(fields, name), EngineOptions()).pass_bytes

    def blocks(name, **attention):
        block = {"attention": attention, "ffn": {"ffn_mult": 5.25}}
        unsized = dict.fromkeys(("intermediate_size", "num_key_value_heads"))
        return size(name, LLAMA_8B | unsized | {"block_configs": [block] * 32})

    llama, attention = size("llama", LLAMA_8B), 32 * 2 * 4096 * (4096 + 1024)
    assert blocks("alike", n_heads_in_group=4) == pytest.approx(llama)
    assert blocks("mlps", n_heads_in_group=None, no_op=True) == pytest.approx(llama - 2 * attention)


def test_a_gguf_counts_its_active_experts_as_they_are_stored(tmp_path):
    writer, kind = gguf.GGUFWriter(tmp_path / "m.gguf", "qwen3moe"), gguf.GGMLQuantizationType.Q4_0
    writer.add_expert_count(8)
    writer.add_expert_used_count(2)
    writer.add_tensor("token_embd.weight", np.zeros((100, 32), np.float16))
    experts = gguf.quantize(np.ones((8, 64, 32), np.float32), kind)
    writer.add_tensor("blk.0.ffn_up_exps.weight", experts, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    facts = probe_target(str(tmp_path / "m.gguf"), EngineOptions())
    assert facts == ("qwen3moe", 100, 32, 100 * 32 * 2 + 2 * 64 * 18)


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "draftwire_draft.auto"]


def test_a_local_model_downloads_nothing_and_logs_the_flag(hub, folder, caplog):
    assert choose(folder(SMOL_1700M)) == "ngram"
    [line] = warnings(caplog)
    assert f"--draft {SMOL} " in line
    assert not hub.asked


def test_a_gated_draft_costs_a_line_and_only_safetensors_are_fetched(hub, caplog):
    hub.models["someone/model"] = {"config.json": json.dumps(LLAMA_8B).encode()}
    hub.models[LLAMA] = "GatedRepo"
    hub.models[SMOL] = {"config.json": b"{}", "model.safetensors": b"1", "pytorch_model.bin": b"2"}
    assert choose_draft("someone/model", EngineOptions(), "cpu") == (SMOL, COMMIT)
    [line] = warnings(caplog)
    assert f"{LLAMA} is gated" in line
    fetched = {path.name for path in Path(constants.HF_HUB_CACHE).glob("*/snapshots/*/*")}
    assert fetched == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("fault", ["missing", "pickled", "refused", "silent"])
def test_a_draft_out_of_reach_costs_one_line(hub, fault, caplog):
    hub.models["someone/model"] = {"config.json": json.dumps(LLAMA_8B).encode()}
    probe_target("someone/model", EngineOptions())  # The model itself is cached.
    if fault == "pickled":
        hub.models[SMOL] = {"config.json": b"{}", "pytorch_model.bin": b"2"}
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        if fault in ("refused", "silent"):
            hub.move_to(silent.getsockname()[1] if fault == "silent" else free_port())
        assert choose("someone/model", revision=COMMIT) == "ngram"
    [line] = warnings(caplog)
    assert (SMOL in line) == (fault in ("missing", "pickled"))  # A hub that is gone is tried once.


def test_a_service_loads_its_choice_or_else_ngram(hub, folder, tiny_draft, caplog):
    snapshot, model = hub.cache(SMOL, tiny_draft), folder(SMOL_1700M)
    assert load_chosen_draft(model, EngineOptions()).describe().drafter == SMOL
    (snapshot / "model.safetensors").write_text("damaged")
    assert load_chosen_draft(model, EngineOptions()).describe().drafter == "ngram"
    [line] = warnings(caplog)
    assert f"not with {SMOL}: cannot read" in line
    assert not hub.asked
