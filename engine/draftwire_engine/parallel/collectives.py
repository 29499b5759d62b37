"""Tensors between ranks, over NCCL or gloo.

The libraries only move data. Their own reductions pick an order by the message's size, which would
make a row's bits depend on its batch.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import Store, TCPStore

from draftwire.errors import DeviceLost
from draftwire_engine.parallel.shards import Shard

_LOOPBACK = "127.0.0.1"
# Idle ranks wait elsewhere, so this bounds only how far one may lag within a pass.
_TIMEOUT = timedelta(seconds=120)
# Values in one rank's partial sum, from which bandwidth costs more than a second exchange.
_LARGE_SUM = 1 << 18


def open_store() -> TCPStore:
    """Where the ranks meet. Left to bind for itself, it would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        timeout=_TIMEOUT,
        master_listen_fd=listener.detach(),
    )


def join_store(port: int) -> TCPStore:
    return TCPStore(_LOOPBACK, port, timeout=_TIMEOUT)


def _open_backend(store: Store, rank: int, size: int, device: torch.device) -> Any:
    """Not by `init_process_group`, whose state is global and whose gloo binds the host's name."""
    options: Any
    if device.type == "cuda":
        os.environ["NCCL_SOCKET_IFNAME"] = "=lo"  # It has no other way to be told.
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        return distributed.ProcessGroupNCCL(store, rank, size, options)
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = _TIMEOUT, [gloo.create_device(hostname=_LOOPBACK)]
    options._threads = 1
    return gloo(store, rank, size, options)


class Collectives:
    """On a GPU these only enqueue work, so a graph can hold them."""

    def __init__(self, store: Store, shard: Shard, device: torch.device) -> None:
        """Waits for the other ranks."""
        self._size, self.exchanges = shard.size, 0
        with self._exchange():
            self._backend = _open_backend(store, shard.rank, shard.size, device)
        self.stack(torch.zeros(1, device=device))  # NCCL takes its memory before KV is planned.

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's `x`: [ranks, *x.shape]."""
        out = x.new_empty((self._size, *x.shape))
        with self._exchange():
            self._backend._allgather_base(out.view(-1), x.contiguous().view(-1)).wait()
        return out

    def sum(self, x: Tensor) -> Tensor:
        """In f32, and in rank order. Both ways do the same additions."""
        if self._size == 2 or x.numel() < _LARGE_SUM or x.numel() % self._size:
            return _add_in_order(self.stack(x))
        # Each rank adds up one piece, and so receives twice `x` instead of once for each rank.
        pieces = x.new_empty((self._size, x.numel() // self._size))
        with self._exchange():
            self._backend.alltoall_base(pieces.view(-1), x.contiguous().view(-1), [], []).wait()
        return self.stack(_add_in_order(pieces)).view(x.shape)

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        self.exchanges += 1
        try:
            yield
        except RuntimeError as error:
            raise DeviceLost(f"the ranks lost touch: {error}") from error


def _add_in_order(parts: Tensor) -> Tensor:
    total = parts[0].float() + parts[1]
    for rank in range(2, len(parts)):
        total += parts[rank]
    return total
