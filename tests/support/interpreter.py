"""Adjusts Triton's interpreter, which stands in for a GPU."""

from dataclasses import replace
from functools import cache
from operator import index

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from draftwire_engine import numerics, warm_up
from draftwire_engine.kernels.triton import matmul, tiles
from draftwire_target.checks import invariance
from draftwire_target.startup import loading

_is_batch_invariant = tiles.is_batch_invariant
_get_np_dtype = interpreter._get_np_dtype
_block_type_init, _tensor_init = tl.block_type.__init__, tl.tensor.__init__
_numpy_dtypes, _block_types, _tensors = {}, {}, {}
# The smallest depth of any matmul tile.
_DOT_STEP = 64


def dot_like_a_tensor_core(monkeypatch):
    """The interpreter's tl.dot is BLAS, whose rounding depends on a row's place in the tile.

    A tensor core's does not. This one does not either, and still depends on the order of the sum.
    Like a tensor core it adds into its accumulator in fixed steps, whatever the tile's depth.
    """

    def create_dot(self, a, b, sums, *_):
        left, right = (np.ascontiguousarray(each.data, np.float32) for each in (a, b))
        total = sums.data
        for start in range(0, len(right), _DOT_STEP):
            step = slice(start, start + _DOT_STEP)
            total = total + np.einsum("mk,kn->mn", left[:, step], right[step])
        return interpreter.TensorHandle(total, sums.dtype.scalar)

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

    # It builds a result's type and shape anew for every operation.
    monkeypatch.setattr(interpreter, "_get_np_dtype", _numpy_dtype)
    monkeypatch.setattr(tl.block_type, "__init__", _init_block_type)
    monkeypatch.setattr(tl.tensor, "__init__", _init_tensor)

    monkeypatch.setattr(warm_up, "_TIMED_STEPS", 1)  # Its times mean nothing.
    monkeypatch.setattr(tiles, "is_batch_invariant", lambda *which: _ask(matmul.matmul, *which))


def _numpy_dtype(dtype):
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = _get_np_dtype(dtype)
    return _numpy_dtypes[dtype.name]


def _init_block_type(self, element, shape):
    if (key := (element.name, *map(index, shape))) not in _block_types:
        _block_type_init(self, element, shape)
        _block_types[key] = vars(self).copy()
    vars(self).update(_block_types[key])


def _init_tensor(self, handle, kind):
    if kind.name not in _tensors:
        _tensor_init(self, None, kind)
        _tensors[kind.name] = vars(self).copy()
    vars(self).update(_tensors[kind.name], handle=handle)


@cache
def _ask(_matmul, device, dtype):
    """Every load asks. Only a test that replaces the matmul can get another answer."""
    return _is_batch_invariant(device, dtype)


def shorten_the_invariance_proof(monkeypatch):
    """A row takes about a second here, and the kernels' own tests cover every tile."""
    prove = loading.prove_invariance
    monkeypatch.setitem(invariance._PROMPT_TOKENS, "cpu", 3)
    monkeypatch.setattr(numerics, "_PROMPT_TOKENS", 2)
    monkeypatch.setattr(numerics, "_CONTEXT_PAGES", 1)
    monkeypatch.setattr(loading, "check_kernels", lambda _: 0)  # It has tests of its own.
    monkeypatch.setattr(loading, "prove_invariance", lambda *given: prove(*given[:2], max_rows=1))
