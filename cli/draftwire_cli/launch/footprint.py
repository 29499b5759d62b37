"""Keeps a process's start short and its memory small."""

import ctypes
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def prepare_worker() -> None:
    """Call it before anything imports torch."""
    # Draft and target take turns on the same cores. torch's idle threads should spin through the
    # gaps within a pass, but not, as they do by default, into the other process's turn.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")
    import_transformers_without_torch()


def import_transformers_without_torch() -> None:
    """The workers take only configs and tokenizers from transformers. If it finds torch, it also
    imports torch.distributed and sympy. It looks for torch once, when it is first imported.

    Call this only in a worker's own process, since transformers' models are then unusable.
    """
    if sys.modules.keys() & {"torch", "transformers"}:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would say torch is absent.
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python then finds no such module.
    try:
        importlib.import_module("transformers")
    finally:
        del sys.modules["torch"]


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and little garbage, so the collector skips them, then and later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def settle() -> None:
    """Call it once a start is over. It returns the memory that the start has freed."""
    gc.collect()
    gc.freeze()  # Otherwise each full collection would walk the model's objects.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
