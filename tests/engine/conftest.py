import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pytest

from draftwire_engine.kernels.cpu import ops, packing, tuner
from tests.support.engines import RUNNABLE


@pytest.fixture(scope="session")
def wide_build(tmp_path_factory):
    """The portable kernels with AVX-512's width, tile and sums of bytes. Any CPU can run them."""
    library = tmp_path_factory.mktemp("wide") / "_native.so"
    sources = (Path(__file__).parents[2] / "engine/draftwire_engine/kernels/cpu/csrc").glob("*.c")
    flags = ["-O1", "-w", "-Wno-psabi", "-ffp-contract=off", "-shared", "-fPIC"]
    flags.append("-Dalways_inline=unused")  # Unrolled at this width, the loops are slow to compile.
    portable = [path for path in sources if not path.name.startswith(("isa_avx", "isa_amx"))]
    shape = ["-DLANES=16", "-DTILE_ROWS=12", "-DPORTABLE_ONLY"]
    shape.append("-DDOT_BYTES(sums, x, codes)=(sums + ADD_PAIRS(MULTIPLY_BYTES(codes, x)))")
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["cc", *flags, *shape, include, *portable, "-lm", "-o", library], check=True)
    spec = importlib.util.spec_from_file_location("_native", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(params=[*RUNNABLE, "avx512-shape"])
def kernels(request, monkeypatch):
    """The name of each path that this CPU can run."""
    if request.param in RUNNABLE:
        return request.param
    for module in (ops, packing, tuner):
        monkeypatch.setattr(module, "_native", request.getfixturevalue("wide_build"))
    return "portable"
