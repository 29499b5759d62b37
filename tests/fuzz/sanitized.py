"""Builds the C kernels with sanitizers, and a command that fuzzes on them."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support import checkpoints, heads
from tests.support.processes import ROOT

SOURCES = ROOT / "engine/draftwire_engine/kernels/cpu/csrc"
FLAGS = [
    *("-shared", "-fPIC", "-O1", "-g1", "-ffp-contract=off"),
    *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
]


def command(folder, *, portable_only=False, **campaign):
    """Arguments for subprocess.run. The portable kernels take a tenth of the whole build's time."""
    sources = [
        path
        for path in SOURCES.glob("*.c")
        if not (portable_only and path.match("isa_*") and path.stem != "isa_portable")
    ]
    extension, only = folder / "_native.so", ["-DPORTABLE_ONLY"] * portable_only
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["gcc", *FLAGS, *only, include, *sources, "-o", extension, "-lm"], check=True)
    settings = json.dumps(campaign | {"subjects": _subjects(folder)})
    return {
        "args": [sys.executable, "-m", "tests.fuzz.child", extension, settings],
        "cwd": ROOT,
        "env": os.environ
        | {
            # Python itself is not instrumented. Without libstdc++, torch's exceptions would abort.
            "LD_PRELOAD": f"{_library('libasan.so')} {_library('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:redzone=128",
            "OMP_NUM_THREADS": "1",  # So that it can fork.
        },
    }


def _library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def _subjects(folder):
    """Each is (service, checkpoint, a head's target). The first nine are one of every kind."""
    llama = checkpoints.save(checkpoints.random_llama(), folder / "llama", corpus=None)
    gemma, assistant, _ = heads.gemma_with_assistant(folder, clustered=True)
    gemma = str(Path(gemma).rename(folder / "gemma"))  # The report goes by these names.
    assistant = str(Path(assistant).rename(folder / "mtp"))
    whole = [
        ("target", llama, None),
        ("draft", llama, None),
        ("target", gemma, None),
        ("draft", "ngram", None),
        ("draft", assistant, gemma),
    ]
    firsts = ["eagle1", "eagle3-specforge", "dflash-zlab-sliding", "dspark-speculators-gated"]
    rest = [name for name in heads.SAVED_HEADS if name not in firsts]
    first, later = (
        [("draft", str(heads.FIXTURES / name), heads.TARGET) for name in names]
        for names in (firsts, rest)
    )
    return whole + first + whole[:3] + later + whole[:2] * 2
