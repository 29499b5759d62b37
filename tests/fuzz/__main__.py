"""Fuzzes the target and draft workers, with the C kernels under AddressSanitizer and UBSan."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz.sanitized import command

parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
parser.add_argument("--seed", type=int, default=0, help="of the first episode; each has the next")
parser.add_argument("--episodes", type=int, default=120, help="each on a new worker")
parser.add_argument("--steps", type=int, default=300, help="in an episode")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.run(**command(Path(folder), **vars(arguments))).returncode)
