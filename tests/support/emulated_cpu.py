"""A pytest plugin that gives its process the AVX-512 and AMX kernels, on a CPU with only AVX2.

Their sources are built on emulated intrinsics, so tests see a CPU that has every instruction set.
With WITHOUT_AMX set, the default is `avx512-bf16`, which rounds the activations of more matrices.
"""

import hashlib
import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "engine/draftwire_engine/kernels/cpu/csrc"
MODULE = "draftwire_engine.kernels.cpu._native"
FLAGS = [
    *("-shared", "-fPIC", "-O2", "-ffp-contract=off", "-mavx2", "-mfma", "-mf16c"),
    *("-flax-vector-conversions", "-Wno-psabi"),
    "-Dalways_inline=unused",  # Unrolled, the emulated loops are slow to compile.
    *("-D__builtin_cpu_supports(feature)=1", "-D__builtin_cpu_is(vendor)=1"),
]
# Each is a file, a text in it that needs the real CPU, and its replacement.
EDITS = [
    ("avx512.h", "<immintrin.h>", '"emulated_cpu.h"'),
    ("avx512.h", '#define VECTOR_REGISTER "v"', ""),
    (
        "amx.h",
        '__asm__ volatile("ldtilecfg %0" ::"m"(config) : "memory")',
        "emulated_ldtilecfg(&config)",
    ),
    ("module.c", "&& enable_amx()", '&& !getenv("WITHOUT_AMX")'),
]


def build():
    paths = [*sorted(SOURCES.iterdir()), Path(__file__).with_suffix(".h")]
    texts = {path.name: path.read_text() for path in paths}
    for name, old, new in EDITS:
        assert old in texts[name]
        texts[name] = texts[name].replace(old, new)
    folder = ROOT / "build/emulated_cpu" / hashlib.sha1(repr((texts, FLAGS)).encode()).hexdigest()
    library = folder / "_native.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text)
        include = f"-I{sysconfig.get_path('include')}"
        subprocess.run(
            ["gcc", *FLAGS, include, *folder.glob("*.c"), "-lm", "-o", library], check=True
        )
    return library


sys.modules[MODULE] = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location(MODULE, build())
)
