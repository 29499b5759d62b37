"""Constrained sampling, for trees with grammar masks, penalties or rejection sampling.

Their rows run in the same pass or graph as all others, which accepts none of their nodes. They are
then sampled and verified here from that pass's logits, so other requests pay nothing for this.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from draftwire.sampling import LogitsAdjustment, SamplingOptions
from draftwire.tree import MAX_DRAW_TOKENS, TokenTree
from draftwire_engine.batch import Draws, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.engine import Engine
from draftwire_engine.logits_processor import LogitsProcessor
from draftwire_target.verify.step import VerifyOutput, read_path

_NO_PICK = -1  # A row that allows no token picks this. It equals no child, so a path ends there.


@dataclass(frozen=True)
class ConstrainedItem:
    segment: Segment
    history: Sequence[int]  # Penalties need these committed tokens.
    masks: Sequence[bytes]

    @property
    def tree(self) -> TokenTree:
        return self.segment.tree or TokenTree()


def is_constrained(segment: Segment, masks: Sequence[bytes]) -> bool:
    tree = segment.tree
    return tree is not None and bool(masks or tree.draws or segment.sampling.adjustment)


def undecided(segment: Segment) -> Segment:
    """Returns the same rows, for a pass that accepts no node and so moves no KV."""
    return replace(segment, sampling=SamplingOptions(), forced_depth=0, returns_logits=True)


def decide(
    engine: Engine, items: Sequence[ConstrainedItem], outputs: Sequence[VerifyOutput]
) -> list[VerifyOutput]:
    """Samples and verifies the trees. `outputs` are from the pass over `undecided` segments."""
    pairs, ops = list(zip(items, outputs, strict=True)), engine.ops
    segments = [replace(each.segment, scored_rows=0) for each in items]
    batch = build_batch(segments, engine.device)
    logits = torch.cat([v.logits[each.segment.scored_rows :] for each, v in pairs]).float()
    histories = [each.history for each in items]
    processor = LogitsProcessor(segments, histories, logits.shape[1], engine.device)
    if any(each.masks for each in items):
        logits.masked_fill_(_forbidden(items, logits), -torch.inf)
    logits = processor.apply(logits, batch)
    is_dead_end = logits.amax(1).isneginf()
    logits.masked_fill_(is_dead_end[:, None], 0)  # The samplers need one finite logit.

    picks = ops.top_tokens(logits, batch.sampling, 1)[0].flatten().contiguous()
    if any(each.tree.draws for each in items):
        rows, draws = _draws(items, engine.device)
        sampling = batch.sampling.map(lambda column: column[rows])
        residuals = ops.residual_logits(logits[rows], sampling, draws)
        picks[rows] = ops.top_tokens(residuals, sampling.untruncated(1), 1)[0].flatten()
    paths = ops.accept(batch, picks.masked_fill_(is_dead_end, _NO_PICK))
    values = torch.cat([paths, picks]).tolist()
    with engine.ranks.together("keep_paths", segments, values[: len(items)]):
        if engine.ranks.dp_attention:
            engine.keep_own_paths(segments, values[: len(items)])
        else:
            engine.keep_paths(batch, paths)

    decided, first = [], len(items)
    for (each, output), path in zip(pairs, values, strict=False):
        end = first + each.segment.tree_outputs
        nodes, token_ids = read_path(each.segment, path, values[first:end])
        if nodes and token_ids[-1] == _NO_PICK:
            # Plain decoding would emit that node's token too, and fail only if it went on.
            nodes, token_ids = nodes[:-1], token_ids[:-1]
        adjusted = logits[first - len(items) : end - len(items)]
        decided.append(replace(output, path=nodes, token_ids=token_ids, adjusted_logits=adjusted))
        first = end
    return decided


def find_dead_end(segment: Segment, masks: Sequence[bytes], output: VerifyOutput) -> str | None:
    """Why no token can follow the root, if `decide` found none."""
    if output.token_ids != [_NO_PICK]:
        return None
    position = segment.start + len(segment.token_ids)
    adjustment = segment.sampling.adjustment or LogitsAdjustment()
    causes = {
        "the grammar or thinking budget": masks and masks[0],
        "the least length (min_tokens or min_new_tokens)": position < adjustment.banned_until,
        "bad_words, suppress_tokens or bad_words_ids": (
            adjustment.suppressed_token_ids or adjustment.sequence_biases
        ),
        "begin_suppress_tokens": (
            adjustment.first_suppressed_token_ids and position == adjustment.prompt_length
        ),
        "allowed_token_ids": adjustment.allowed_token_ids,
        "no_repeat_ngram_size": adjustment.no_repeat_ngram_size,
    }
    named = "; ".join(name for name, acts in causes.items() if acts)
    return f"at position {position}, these together forbid every token: {named}"


def _forbidden(items: Sequence[ConstrainedItem], logits: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    anything = b"\xff" * -(-vocab_size // 8)
    masks = bytearray().join(
        (each.masks[node] if each.masks else b"") or anything
        for each in items
        for node in range(each.segment.tree_outputs)
    )
    packed = torch.frombuffer(masks, dtype=torch.uint8).to(logits.device)
    bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    return bits.view(rows, -1)[:, :vocab_size] == 0


def _draws(items: Sequence[ConstrainedItem], device: torch.device) -> tuple[Tensor, Draws]:
    """The rows that have a draw. The children of the others are point masses, and accepting one
    when it equals the target's own sample is already the rejection rule."""
    shape = (sum(len(each.tree.draws) for each in items), MAX_DRAW_TOKENS)
    token_ids, logits = np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32)
    rows: list[int] = []
    children, thresholds, first = [], [], 0
    for each in items:
        segment = each.segment
        # This noise is independent of the draft's and the residual's, and new in each round.
        uniform = np.random.default_rng(
            [segment.start + len(segment.token_ids), segment.sampling.seed]
        )
        for draw in each.tree.draws:
            token_ids[len(rows), : len(draw.token_ids)] = draw.token_ids
            logits[len(rows), : len(draw.logits)] = draw.logits
            children.append(len(each.tree.child_tokens(draw.node)))
            thresholds.append(uniform.random(MAX_DRAW_TOKENS, np.float32))
            rows.append(first + draw.node)
        first += segment.tree_outputs
    columns = (token_ids, logits, children, np.stack(thresholds))
    draws = Draws(*(torch.as_tensor(column, device=device) for column in columns))
    return torch.tensor(rows, device=device), draws
