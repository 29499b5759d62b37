"""Tries a grammar in a process of its own.

llguidance's limits do not cover all of its compiler: a long chain of references overflows the
stack, and some patterns take minutes or gigabytes. The gateway could stop none of that.
"""

import re
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CPU_SECONDS = 2
MEMORY_BYTES = 128 << 20
# An object takes four items for each optional property, and the default allows only 500 of them.
LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
# Well below the stack of the gateway's own threads.
_STACK_BYTES = 2 << 20


def survives(grammar: str) -> bool:
    # The trial's tokenizer has only bytes, and a token that it lacks would end the work early.
    source = re.sub(r"<\[[\d\s,^-]+\]>", "<[0]>", grammar).encode()
    trial = subprocess.run([sys.executable, "-P", __file__], input=source, capture_output=True)
    return trial.returncode == 0


def _compile(grammar: str) -> None:
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
