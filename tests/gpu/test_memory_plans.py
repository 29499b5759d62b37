"""Published models' memory on an 80 GB GPU, counted from their configs."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.support import shapes
from draftwire.errors import StartupError
from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_cli.launch import gpu_share
from draftwire_cli.launch.gpu_share import Pair, draft_share
from draftwire_draft.blueprint import draft_blueprint
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.footprint import Blueprint
from draftwire_engine.kernels.triton import indexer, launch, scratch, tiles
from draftwire_engine.kernels.triton.ops import TritonOps
from draftwire_engine.kv_layouts.pages import KvCache, LayerCache, pages_for
from draftwire_engine.layers.loader import Loader
from draftwire_engine.memory import plan_kv, usable_memory
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel.shards import Shard, length

META = torch.device("meta")
H100 = 81_000 << 20
DUMMY = EngineOptions(load_format="dummy")
SHAPES = {
    "llama-8b": shapes.LLAMA_3_1_8B,
    "llama-1b": shapes.LLAMA_3_2_1B,
    "eagle-3": shapes.LLAMA_3_1_8B_EAGLE_3,
    "qwen-30b": shapes.QWEN3_30B_A3B,
    "qwen-27b": shapes.QWEN3_5_27B,
    "qwen-0.6b": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "max_position_embeddings": 40960,
    },
    # transformers' defaults are the published model's.
    "nemotron": {"model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"]},
    "deepseek": {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]},
    "v3.2": {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    return {name: shapes.write_config(shape, root / name) for name, shape in SHAPES.items()}


def plan(blueprint, options, share):
    """What a worker does with its share."""
    options = replace(options, gpu_memory_utilization=share)
    footprint = blueprint.gpu_footprint(options)
    return plan_kv(
        options,
        usable_memory(options, torch.device("cuda"), footprint.reserve, 1),
        weight_bytes=footprint.weight_bytes,
        sizes=footprint.kv,
        max_positions=blueprint.config.max_positions,
    )


@pytest.mark.parametrize(
    ("target", "draft", "options", "contexts"),
    [
        ("llama-8b", "llama-1b", {}, (131072, 131072)),
        ("llama-8b", "eagle-3", {}, (131072, 131072)),
        ("qwen-30b", "qwen-0.6b", {}, (40960, 16384)),
        ("qwen-27b", "mtp", {}, (32768, 131072)),
        ("qwen-27b", "mtp", {"max_model_len": 135_000}, (135_000, 16384)),
        ("qwen-30b", "qwen-0.6b", {"kv_cache_memory_bytes": 96 << 25}, (32768, 28064)),
    ],
)
def test_a_target_and_its_draft_share_one_gpu(
    monkeypatch, folders, target, draft, options, contexts
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (H100, H100))
    theirs = replace(DUMMY, **options)
    ours, draft = replace(theirs, max_model_len=None), folders.get(draft, draft)
    share = draft_share(Pair(folders[target], draft, theirs, ours), H100, H100)
    checkpoint = open_checkpoint(folders[target])
    plans = (
        plan(Blueprint.of_model(checkpoint, theirs), theirs, 0.9 - share),
        plan(draft_blueprint(draft, checkpoint, ours), ours, share),
    )
    assert tuple(each.max_model_len for each in plans) == contexts


def test_more_ranks_leave_the_draft_more(folders):
    pair = Pair(folders["qwen-30b"], folders["qwen-0.6b"], DUMMY, DUMMY)
    assert draft_share(replace(pair, ranks=2), H100, H100) > 2 * draft_share(pair, H100, H100)


def test_a_draft_that_fills_the_gpu_is_refused(folders):
    with pytest.raises(StartupError, match=r"alone needs \d+\.\d GB of the 8\.6 GB"):
        draft_share(Pair(folders["llama-1b"], folders["llama-8b"], DUMMY, DUMMY), 8 << 30, H100)


def test_the_counting_process_hands_its_error_back(monkeypatch):
    monkeypatch.setattr(gpu_share, "_has_cuda_driver", lambda: True)
    pair = Pair("target", "draft", DUMMY, replace(DUMMY, device="cuda:99"))
    with pytest.raises(StartupError, match="there is no cuda:99"):
        gpu_share.measure_draft_share(pair, {}, None)


class PeakMemory(TorchDispatchMode):
    """Of the storage that ops allocate within the block."""

    def __init__(self):
        super().__init__()
        self.peak, self._alive = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op, _types, arguments=(), settings=None):
        def storages(tree):
            return {x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}

        result = op(*arguments, **settings or {})
        for each in storages(result) - storages((arguments, settings)):
            self._alive[each] = each.nbytes()
        self.peak = max(self.peak, sum(self._alive.values()))
        return result


@pytest.mark.parametrize(
    ("name", "fewer"),
    [
        ("llama-8b", {"num_hidden_layers": 2}),
        ("qwen-30b", {"num_hidden_layers": 2, "num_experts": 8}),
        ("qwen-27b", {"num_hidden_layers": 4}),
        ("nemotron", {"hybrid_override_pattern": "M-M", "intermediate_size": 8192}),
        ("nemotron", {"hybrid_override_pattern": "MEM", "moe_latent_size": 1024}),
        ("deepseek", {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16}),
        ("v3.2", {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16}),
    ],
)
def test_the_reserve_covers_a_pass_of_a_tree_and_a_chunk(monkeypatch, tmp_path, name, fewer):
    def empty(_name, shape, dtype, **_):
        return torch.empty([*map(length, shape)], dtype=dtype, device=META)

    monkeypatch.setattr(launch, "launch", lambda *_, **__: None)
    monkeypatch.setattr(tiles, "is_batch_invariant", lambda *_: True)
    monkeypatch.setattr(tiles.TunedMatmul, "tile", lambda *_: tiles.CANDIDATES[512][0])
    family = read_family(open_checkpoint(shapes.write_config(SHAPES[name] | fewer, tmp_path)))
    config, ops = family.config, TritonOps(META, torch.bfloat16, exact=True)
    weights = SimpleNamespace(tensor=empty, weight=empty, has=lambda _: False)
    model, rows = family.build(Loader(weights, ops, config.dtype, 64)), ops.default_pass_rows
    pages, tree, greedy = range(pages_for(32768)), TokenTree((0,), (0,), (1.0,)), SamplingOptions()
    segments = (
        Segment(pages, 0, [0], tree, greedy),
        Segment(pages, 0, [0] * (rows - 2), None, greedy),
    )
    batch, cache = build_batch(segments, META), KvCache(config.page_layouts, ops, len(pages))
    with PeakMemory() as memory:
        model.forward(batch, cache, (0, 1, 2))
    assert memory.peak < scratch.pass_bytes(config, Shard(), rows, 32768) < 1.5 * memory.peak


@pytest.mark.parametrize(("rows", "context"), [(2048, 1 << 20), (2048, 4096), (32, 163840)])
def test_an_indexers_scores_are_counted(monkeypatch, rows, context):
    monkeypatch.setattr(launch, "launch", lambda *_, **__: None)
    chunk = Segment(range(pages_for(context)), 0, [0] * rows, None, SamplingOptions())
    batch, queries = build_batch([chunk], META), torch.empty(rows, 64, 128, device=META)
    with PeakMemory() as memory:
        indexer.select_tokens(queries, queries, batch, LayerCache(queries, queries), 2048)
    assert memory.peak <= indexer.scratch_bytes(rows, 2048, context) < min(1.5 * memory.peak, 4e8)
