"""Many episodes, each with its own seed, worker and options."""

import gc
import json
import logging
import os
import random
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch

from draftwire.worker.sequence_table import SequenceKey
from draftwire_engine.batch import Sampling
from draftwire_engine.config import Activation
from draftwire_engine.kernels.cpu import _native
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform import device
from draftwire_engine.quantization.online import quantize_to_int4, quantize_to_int8
from tests.fuzz import instruments
from tests.fuzz.episodes import DraftEpisode, RaiseErrors, TargetEpisode
from tests.fuzz.peers import CONTEXT
from tests.support.graphs import Capture


def run_episode(seed, subject, steps):
    rng, (service, name, target_model) = random.Random(seed), subject
    options = EngineOptions(
        device="cpu",
        kernels=rng.choice(_native.instruction_sets())[0],
        dtype=rng.choice(["auto", "auto", "bfloat16", "float16", "float32"]),
        quantization=rng.choice([None, None, None, None, "int8", "int4"]),
        max_model_len=CONTEXT,
        enable_prefix_caching=rng.random() < 0.8,
        enforce_eager=rng.random() < 0.7,
        max_cudagraph_capture_size=rng.choice([4, 16] if service == "draft" else [16, 70]),
    )
    with (
        patch.object(device, "graph_capture", lambda _: Capture()),
        instruments.exact_allocations(tapes=rng.random() < 0.5),
        instruments.kv_pages(rng.choice([8, 16, 40])),
    ):
        if service == "target":
            episode = TargetEpisode(rng, name, options)
        else:
            episode = DraftEpisode(rng, name, options, target_model)
        episode.run(steps)
    gc.collect()
    kept = [each for each in gc.get_objects() if type(each) is SequenceKey]
    assert not kept, f"the worker still has state for {kept}"
    return episode.counts


def feed_any_bits(seed):
    """Finite inputs can overflow within a head, so a kernel must take any floats, NaN too."""
    torch.manual_seed(seed)
    hot = Sampling.greedy(64, torch.device("cpu")).untruncated(temperature=1)
    cut = replace(hot, top_ks=hot.top_ks + 5, top_ps=hot.top_ps / 2, gaps=hot.top_ps)
    forms = torch.Tensor.bfloat16, quantize_to_int8, quantize_to_int4
    for (kernels, _), form in product(_native.instruction_sets(), forms):
        ops = CpuOps(kernels)
        bits = torch.randint(-(2**31), 2**31, (64, 100), dtype=torch.int32)
        bits[::2] |= 0x7F800000  # Rows of nothing but NaN.
        x = bits.view(torch.float32)
        ops.linear(x, ops.pack([form(torch.randn(40, 100))]))
        ops.linear(x[:37, :96].contiguous(), ops.pack([form(torch.randn(40, 96))]))
        ops.add_norm(x.clone(), x, x[1], 1e-5)
        ops.gated(x, Activation.GELU)
        ops.soft_cap(x.clone(), 5.0)
        ops.log_normalizers(x)
        for sampling in (hot, cut):
            assert set(ops.top_tokens(x, sampling, 8)[0].flatten().tolist()) <= set(range(100))


def check_detection(subject):
    """Each planted fault must be found, or a clean run would mean nothing."""
    for plant, sign in instruments.PLANTED_FAULTS.items():
        with tempfile.TemporaryFile("w+") as log:
            if not (child := os.fork()):
                os.dup2(log.fileno(), sys.stderr.fileno())
                try:
                    with plant():
                        for seed in range(5):
                            run_episode(seed, subject, steps=300)
                except Exception:
                    traceback.print_exc()
                os._exit(0)
            os.waitpid(child, 0)
            log.seek(0)
            report = log.read()
        assert sign in report, f"{plant.__name__} went unnoticed:\n{report}"
        print(f"planted {plant.__name__}: {sign}", flush=True)


def run_campaign(subjects, seed, episodes, steps):
    logging.getLogger().addHandler(RaiseErrors())
    gc.freeze()  # Each episode looks through all objects that came since.
    feed_any_bits(seed)
    total = Counter()
    for each in range(seed, seed + episodes):
        subject = subjects[each % len(subjects)]
        title = f"{subject[0]} {Path(subject[1]).name}"
        print(f"seed {each}, {title}: ", end="", flush=True)
        print(json.dumps(count := run_episode(each, subject, steps), sort_keys=True), flush=True)
        total += count
    print(f"total: {json.dumps(total, sort_keys=True)}", flush=True)
    check_detection(subjects[0])
