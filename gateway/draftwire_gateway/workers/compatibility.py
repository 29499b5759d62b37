"""Checks that a worker can serve the gateway's model."""

import math

from google.protobuf.text_format import MessageToString

from draftwire.hidden_states import row_bytes
from draftwire.v1 import draft_pb2, target_pb2
from draftwire.worker.version import PROTOCOL_VERSION, describe_mismatch

# Replicas must agree on these, or a request that moves would change its text.
_IDENTITY = ("tokenizer_fingerprint", "simulated_acceptance", "lora_numerics_id")


class IncompatibleWorker(Exception):
    """The worker that answered is not one that this gateway can use."""


def check_protocol(
    worker: target_pb2.TargetServiceInfoResponse | draft_pb2.DraftServiceInfoResponse,
) -> None:
    if worker.protocol_version != PROTOCOL_VERSION:
        raise IncompatibleWorker(describe_mismatch(worker.protocol_version, PROTOCOL_VERSION))


def check_replica(
    served: target_pb2.TargetServiceInfoResponse, replica: target_pb2.TargetServiceInfoResponse
) -> None:
    """A target that started as the served model did may have other weights, for now."""
    check_protocol(replica)
    started_alike = replica.state.first_numerics_id == served.state.first_numerics_id
    for name in _IDENTITY if started_alike else ("numerics_id", *_IDENTITY):
        if (theirs := getattr(replica, name)) != (ours := getattr(served, name)):
            raise IncompatibleWorker(
                f"its {name} is {theirs!r} ({replica.model!r} on {replica.kernels!r}), and this "
                f"gateway serves {ours!r} ({served.model!r} on {served.kernels!r})"
            )


def check_drafter(
    target: target_pb2.TargetServiceInfoResponse, draft: draft_pb2.DraftServiceInfoResponse
) -> int:
    """Returns the bytes of hidden states that the drafter reads for a token, if it is usable."""
    check_protocol(draft)
    ours, theirs = target.tokenizer_fingerprint, draft.tokenizer_fingerprint
    if ours and theirs and ours != theirs:
        raise IncompatibleWorker(
            f"{draft.drafter} was started for a different tokenizer from {target.model}'s; "
            "give it that model as --target-model"
        )
    if 0 < draft.max_depth < math.ceil(target.simulated_acceptance) - 1:
        raise IncompatibleWorker(
            f"{draft.drafter} drafts {draft.max_depth} tokens deep, which cannot give the "
            f"simulated {target.simulated_acceptance:g} tokens a round"
        )
    if not draft.HasField("aux_spec"):
        return 0
    if draft.target_shape != target.shape:
        expected, found = (
            MessageToString(each, as_one_line=True, use_short_repeated_primitives=True)
            for each in (draft.target_shape, target.shape)
        )
        raise IncompatibleWorker(
            f"{draft.drafter} was loaded for ({expected}), but {target.model} is ({found})"
        )
    try:
        return row_bytes(draft.aux_spec, target.shape)
    except ValueError as error:
        raise IncompatibleWorker(str(error)) from error
