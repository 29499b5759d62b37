"""A target of several ranks. Rank 0 serves, and the others run its calls on their own shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch

from draftwire.errors import DeviceLost, StartupError
from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel.lockstep import Follower, Leader
from draftwire_engine.parallel.processes import RankProcesses, one_line
from draftwire_engine.parallel.shards import Shard, check_heads
from draftwire_engine.platform.cpu_info import usable_threads
from draftwire_engine.platform.device import rank_devices
from draftwire_target.checks.kernels import compare_kernels
from draftwire_target.verify.dp_attention import new_verifier


class _Assignment(NamedTuple):
    shard: Shard
    model: str
    folder: Path
    options: EngineOptions
    dp_attention: bool


@contextmanager
def leading_engine(
    checkpoint: Checkpoint, options: EngineOptions, size: int, dp_attention: bool = False
) -> Iterator[Engine]:
    """Starts the other ranks and yields rank 0's engine. They build a Verifier next, whose warm-up
    has collectives, so the block must build one too. They keep running unless the block raises."""
    if size == 1:
        if dp_attention:
            raise StartupError("--enable-dp-attention needs a --tensor-parallel-size of 2 or more")
        yield Engine(checkpoint, options)
        return
    config = read_family(checkpoint, options).config
    if not dp_attention:
        check_heads(size, config.query_heads, {layer.kv.heads for layer in config.layers})
    elif not any(layer.moe for layer in config.layers):
        raise StartupError(
            f"--enable-dp-attention splits only experts, and {checkpoint.name} has none: "
            "leave it out, or start a target for each device"
        )
    own, *others = (replace(options, device=name) for name in rank_devices(options, size))
    threads = max(usable_threads() // size, 1)
    torch.set_num_threads(threads)
    environment = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    followers = RankProcesses("draftwire_target.rank", size, environment)
    try:
        for rank, (channel, theirs) in enumerate(zip(followers.channels, others, strict=True), 1):
            model = checkpoint.name, checkpoint.folder
            channel.send(_Assignment(Shard(rank, size), *model, theirs, dp_attention))
        engine = Engine(checkpoint, own, Leader(followers, dp_attention))
        followers.watch()
        yield engine
    except BaseException as error:
        cause = isinstance(error, DeviceLost) and (followers.cause_of_loss() or one_line(error))
        followers.close()
        if cause:
            raise StartupError(cause) from error
        raise


def follow(channel: Connection) -> NoReturn:
    shard, model, folder, options, dp_attention = channel.recv()
    ranks = Follower(shard, channel, dp_attention)
    engine = Engine(open_checkpoint(model, options, folder), options, ranks)
    verifier = new_verifier(engine)
    ranks.follow(
        {
            "verify": verifier.verify,
            "keep_aux_layers": verifier.keep_aux_layers,
            "enable_graphs": verifier.enable_graphs,
            "keep_paths": engine.keep_own_paths,
            "copy_page": engine.copy_page,
            "compare_kernels": partial(compare_kernels, engine),
            "probe": engine.probe,
            "probe_slot": engine.probe_slot,
            "read_kv": engine.read_kv,
            "set_adapter": engine.set_adapter,
            "read_model": engine.read_model,
            "exchange_model": engine.exchange_model,
            "drop_staged_model": engine.drop_staged_model,
        }
    )
