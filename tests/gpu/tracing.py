"""Stands in for the capture of a CUDA graph, on the CPU.

Like a graph, the trace keeps only the ops and the kernel launches, with their grids and scalar
arguments as they were. Anything that the step decided in Python stays decided.
"""

import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from draftwire_engine.kernels.triton import launch

real_launch, launches = launch.launch, []


@torch.library.custom_op("draftwire_test::launch", mutates_args=["tensors"])
def traced_launch(number: int, tensors: list[Tensor]) -> None:
    kernel, grid, arguments, settings = launches[number]
    supply = iter(tensors)
    filled = tree_map(lambda each: next(supply) if each is Tensor else each, arguments)
    with torch._C.DisableTorchFunction():  # The interpreter is the device, and may read.
        real_launch(kernel, grid, *filled, **settings)


def record_launch(kernel, grid, *arguments, **settings):
    blanked = tree_map_only(Tensor, lambda _: Tensor, arguments)
    launches.append((kernel, grid, blanked, settings))
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
    traced_launch(len(launches) - 1, tensors)


class HostRead(AssertionError):
    pass


class NoCopies(TorchFunctionMode):
    """These move data between host and device without an op that a trace would show."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in {"tolist", "numpy", "cpu", "tensor", "as_tensor", "__array__"}:
            raise HostRead(func.__name__)
        return func(*args, **kwargs or {})


class NoWaits(TorchDispatchMode):
    """Ops whose result, or its shape, makes the host wait for the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
        if waits:
            raise HostRead(func)
        return func(*args, **kwargs or {})


def capture(step):
    def guarded():
        with NoCopies(), NoWaits():
            return step()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "launch", record_launch)
        return make_fx(guarded)()
