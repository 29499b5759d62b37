"""The real target and draft services, with models that cost nothing.

Every sequence is one text over and over. The drafter proposes chains of up to seven tokens, of
which the first three are right. All else runs as usual: gRPC, the checks, and the KV page tables.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.support.forked import Forked
from draftwire.tree import TokenTree
from draftwire.v1 import draft_pb2
from draftwire_draft.drafters.ngram import NgramDrafter
from draftwire_draft.interface import DraftJob
from draftwire_engine.batch import Segment
from draftwire_target import service
from draftwire_target.startup import loading
from draftwire_target.verify.step import Verifier, VerifyOutput

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Only its tokenizer and its shape matter.
_TEXT = "The quick brown fox jumps over the lazy dog, and then walks home through the café's yard. "
_PROBS, _RIGHT = (0.99, 0.98, 0.97, 0.3, 0.2, 0.1, 0.05), 3
_NOTHING = torch.empty(0)


@contextmanager
def free_workers(cores: Sequence[int]) -> Iterator[list[str]]:
    """Starts the workers, and yields the gateway's flags for them."""
    text = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(_TEXT).ids
    steps = partial(os.sched_setaffinity, 0, cores), partial(_make_free, text)
    room = "--max-num-batched-tokens=1024", "--kv-cache-memory-bytes=4000000000"
    with (
        tempfile.TemporaryDirectory() as logs,
        Forked(["target", MODEL, "--port=0", *room], Path(logs, "target"), *steps) as target,
        Forked(["draft", "ngram", "--port=0"], Path(logs, "draft"), *steps) as draft,
    ):
        yield [f"--target-address={target.address}", f"--draft-address={draft.address}"]


class RunningGateway(NamedTuple):
    pid: int
    address: str
    url: str


@contextmanager
def pinned_gateway(flags: Sequence[str], cores: Sequence[int]) -> Iterator[RunningGateway]:
    arguments = ["gateway", "--port=0", "--grpc-port=0", *flags]
    with (
        tempfile.TemporaryDirectory() as logs,
        Forked(
            arguments, Path(logs, "gateway"), partial(os.sched_setaffinity, 0, cores)
        ) as gateway,
    ):
        yield RunningGateway(gateway.pid, gateway.address, gateway.url)


def _make_free(text: Sequence[int]) -> None:
    def following(length: int, count: int) -> list[int]:
        return [text[position % len(text)] for position in range(length, length + count)]

    def verify(_: Verifier, segments: Sequence[Segment]) -> list[VerifyOutput]:
        outputs = []
        for segment in segments:
            accepted = min(len(segment.tree or ()), _RIGHT)
            count = 0 if segment.tree is None else accepted + 1
            token_ids = following(segment.start + len(segment.token_ids), count)
            path = list(range(1, accepted + 1))
            outputs.append(VerifyOutput(path, token_ids, _NOTHING, _NOTHING, False))
        return outputs

    def propose(_: NgramDrafter, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        chains = ((job, _PROBS[: job.node_budget]) for job in jobs)
        return [TokenTree.chain(following(job.update.end, len(p)), p) for job, p in chains]

    def describe(_: NgramDrafter) -> draft_pb2.DraftServiceInfoResponse:
        return draft_pb2.DraftServiceInfoResponse(drafter="free")

    def load_target(options: loading.TargetOptions) -> Any:
        loaded = loading.load_target(options)  # Its warm-up needs the real model.
        patch.object(Verifier, "verify", verify).start()
        return loaded

    patch.multiple(NgramDrafter, propose=propose, describe=describe).start()
    patch.object(service, "load_target", load_target).start()
