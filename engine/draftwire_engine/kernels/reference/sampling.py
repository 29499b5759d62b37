"""The sampling rule, in plain torch.

A token's score is `logit + temperature * gumbel(seed, position, token_id)`, and the best score
among the tokens that min-p, top-k and top-p leave is an exact sample (the Gumbel-max trick). The
noise depends on nothing else, so a drafter can add the same noise and predict the sample.
"""

import torch
from torch import Tensor

from draftwire_engine.batch import Sampling

_WORD = 0xFFFFFFFF


def noisy_scores(logits: Tensor, sampling: Sampling) -> Tensor:
    """[outputs, vocab]. Truncated tokens score -inf."""
    scores = logits.clone()
    for row in sampling.temperatures.nonzero().flatten().tolist():
        noise = gumbel(int(sampling.seeds[row]), int(sampling.positions[row]), logits.shape[1])
        scores[row] = truncated(logits, sampling, row) + float(sampling.temperatures[row]) * noise
    return scores


def truncated(logits: Tensor, sampling: Sampling, row: int) -> Tensor:
    """Sets one row's cut tokens to -inf. Cutting by value keeps ties together."""
    temperature = float(sampling.temperatures[row])
    top_k, top_p = int(sampling.top_ks[row]), float(sampling.top_ps[row])
    if not logits[row].max().isfinite():  # The caller drops a broken row's sample.
        return logits[row]
    ranked = logits[row].sort(descending=True).values
    ranked = ranked[ranked >= ranked[0] - sampling.gaps[row].float()]
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        shares = ((ranked.double() - ranked[0]) / temperature).softmax(0)
        ranked = ranked[shares.cumsum(0) - shares < top_p]
    return torch.where(logits[row] >= ranked[-1], logits[row], -torch.inf)


def gumbel(seed: int, position: int, vocab_size: int) -> Tensor:
    """[vocab], f32. Token t takes word t % 4 of the block with counter (t // 4, position, 0, 0)."""
    blocks = torch.arange((vocab_size + 3) // 4)
    zeros = torch.zeros_like(blocks)
    words = torch.stack(philox((blocks, zeros + position, zeros, zeros), seed), dim=1)
    uniform = (words.flatten()[:vocab_size].double() + 0.5) / 2**32
    # Uses 1 - u, so that the rare large values come from small u, where floats are finest.
    return -(-(-uniform).log1p()).log().float()


def philox(counter: tuple[Tensor, ...], key: int) -> tuple[Tensor, ...]:
    """Philox4x32-10 (Salmon et al., 2011), on 32-bit words held in int64."""
    a, b, c, d = counter
    low_key, high_key = key & _WORD, key >> 32 & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32 & _WORD) ^ b ^ low_key, second & _WORD
        c, d = (first >> 32 & _WORD) ^ d ^ high_key, first & _WORD
        low_key, high_key = (low_key + 0x9E3779B9) & _WORD, (high_key + 0xBB67AE85) & _WORD
    return a, b, c, d
