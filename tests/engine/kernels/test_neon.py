"""The Arm kernels, cross-compiled and emulated. On Arm itself the other tests run them."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
SOURCES = ROOT / "engine/draftwire_engine/kernels/cpu/csrc"


@pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, EMULATOR))), reason=f"needs {COMPILER} and {EMULATOR}"
)
def test_neon_agrees_with_the_portable_kernels_and_is_batch_invariant(tmp_path):
    files = [SOURCES / name for name in ("isa_neon.c", "isa_portable.c", "threads.c")]
    files.append(Path(__file__).with_name("run_kernels.c"))
    flags = ["-O3", "-ffp-contract=off", "-static", f"-I{SOURCES}"]
    subprocess.run([COMPILER, *flags, *files, "-lm", "-o", tmp_path / "run"], check=True)
    run = subprocess.run([EMULATOR, tmp_path / "run"], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "")
