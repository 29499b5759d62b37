"""Adjusts Triton's interpreter, which stands in for a GPU."""

from dataclasses import replace
from functools import cache

import numpy as np
from triton.runtime import interpreter

from draftwire_engine import warm_up
from draftwire_engine.kernels.triton import matmul

_agreeing_tiles = matmul.agreeing_tiles


def dot_like_a_tensor_core(monkeypatch):
    """The interpreter's tl.dot is BLAS, whose rounding depends on a row's place in the tile.

    A tensor core's does not. This one does not either, and still depends on the order of the sum.
    """

    def create_dot(self, a, b, sums, *_):
        left, right = (np.ascontiguousarray(each.data, np.float32) for each in (a, b))
        product = np.einsum("mk,kn->mn", left, right)
        return interpreter.TensorHandle(product + sums.data, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)


def skip_repeated_work(monkeypatch):
    """None of this changes what a kernel computes."""
    # It does each integer operation twice, for an assertion that it makes only in debug mode.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    # It patches triton.language at every call within a kernel. Once a launch is enough.
    patch, run_grid, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch(*arguments, **settings):
        scopes.clear()
        run_grid(*arguments, **settings)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)

    monkeypatch.setattr(warm_up, "_TIMED_STEPS", 1)  # Its times mean nothing.
    monkeypatch.setattr(matmul, "agreeing_tiles", lambda *which: _tiles_of(matmul.matmul, *which))


@cache
def _tiles_of(_matmul, device, dtype):
    """Every load asks. Only a test that replaces the matmul can get another answer."""
    return _agreeing_tiles(device, dtype)
