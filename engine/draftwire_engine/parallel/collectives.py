"""All-gather, all-to-all and a batch-invariant all-reduce, over NCCL or gloo.

The libraries only move data. Their own all-reduce picks its order of additions by the message's
size, which would make a row's result depend on its batch.
"""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import Store, TCPStore

from draftwire.errors import DeviceLost
from draftwire_engine.parallel.ranks import Adder
from draftwire_engine.parallel.shards import Shard

_LOOPBACK = "127.0.0.1"
# A collective waits this long for a slow rank. Idle ranks wait on their pipes, without a limit.
TIMEOUT = timedelta(seconds=120)
# From this many values on, the bandwidth that a reduce-scatter saves is worth a second collective.
_LARGE_SUM = 1 << 18


def open_store() -> TCPStore:
    """Opens the rendezvous store on a socket of ours, or it would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        timeout=TIMEOUT,
        master_listen_fd=listener.detach(),
    )


def join_store(port: int) -> TCPStore:
    return TCPStore(_LOOPBACK, port, timeout=TIMEOUT)


def _open_backend(store: Store, rank: int, size: int, device: torch.device) -> Any:
    """Avoids `init_process_group`, whose state is global and whose gloo binds the host name."""
    options: Any
    if device.type == "cuda":
        os.environ["NCCL_SOCKET_IFNAME"] = "=lo"  # NCCL has no other way to stay on loopback.
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        return distributed.ProcessGroupNCCL(store, rank, size, options)
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = TIMEOUT, [gloo.create_device(hostname=_LOOPBACK)]
    options._threads = 1
    return gloo(store, rank, size, options)


class Collectives:
    """On a GPU these only enqueue work, so a CUDA graph can capture them."""

    def __init__(self, store: Store, shard: Shard, device: torch.device, add: Adder) -> None:
        """Waits for the other ranks."""
        self.rank, self._size, self.exchanges = shard.rank, shard.size, 0
        self.add = add
        with self._exchange():
            self._backend = _open_backend(store, shard.rank, shard.size, device)
        self.stack(torch.zeros(1, device=device))  # This makes NCCL allocate before KV is sized.

    def stack(self, x: Tensor) -> Tensor:
        """All-gather: [ranks, *x.shape]."""
        out = x.new_empty((self._size, *x.shape))
        with self._exchange():
            self._backend._allgather_base(out.view(-1), x.contiguous().view(-1)).wait()
        return out

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce, in f32 and in rank order. Both branches do the same additions."""
        if self._size == 2 or x.numel() < _LARGE_SUM or x.numel() % self._size:
            return self.add(self.stack(x))
        # Reduce-scatter, then all-gather: a rank receives 2 times `x`'s size, not `ranks` times.
        pieces = x.new_empty((self._size, x.numel() // self._size))
        with self._exchange():
            self._backend.alltoall_base(pieces.view(-1), x.contiguous().view(-1), [], []).wait()
        return self.stack(self.add(pieces)).view(x.shape)

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """The counts are of rows, to each rank and from each. Any may be zero."""
        out = x.new_empty((sum(received), *x.shape[1:]))
        with self._exchange():
            self._backend.alltoall_base(out, x.contiguous(), [*received], [*sent]).wait()
        return out

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        self.exchanges += 1
        try:
            yield
        except RuntimeError as error:
            raise DeviceLost(f"a collective failed: {error}") from error
