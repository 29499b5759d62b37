"""The sampling oracle: transformers' logits processors, and a chi-square test against them."""

import torch
from scipy.stats import chisquare
from transformers import (
    AutoModelForCausalLM,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


def transformers_distribution(logits, temperature, top_k, top_p, min_p=0):
    scores = TemperatureLogitsWarper(float(temperature))(None, logits[None].double())
    if min_p:
        scores = MinPLogitsWarper(min_p)(None, scores)
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    return scores[0].softmax(0)


def assert_fits(samples, probabilities):
    observed = samples.bincount(minlength=len(probabilities)).double()
    assert observed[probabilities == 0].sum() == 0, "a truncated outcome was drawn"
    expected = probabilities * len(samples)
    common = expected >= 5
    bins = [(observed[common], expected[common])]
    if expected[~common].sum() > 0:  # The test needs rare outcomes pooled.
        bins.append((observed[~common].sum()[None], expected[~common].sum()[None]))
    assert chisquare(*(torch.cat(side) for side in zip(*bins, strict=True))).pvalue > 1e-3


def joint_distribution(folder, prompt, length, allowed=None, **options):
    """Each continuation's probability under transformers, over the `allowed` tokens if given."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)

    def shares(prefix):
        logits = model(torch.tensor([[*prompt, *prefix]])).logits[0, -1]
        if allowed:
            logits[[token for token in range(len(logits)) if token not in allowed]] = -torch.inf
        return enumerate(transformers_distribution(logits, **options).tolist())

    joint = {(): 1.0}
    for _ in range(length):
        joint = {
            (*prefix, token): prob * share
            for prefix, prob in joint.items()
            for token, share in shares(prefix)
            if share
        }
    return joint


def sample_many(client, prompt, count, **options):
    streams = (client.generate(prompt, n=100, seed=s, **options) for s in range(count // 100))
    return [choice for stream in streams for choice in stream.wait().choices]


def assert_fits_joint(answers, joint):
    index = {outcome: place for place, outcome in enumerate(joint)}
    outcomes = torch.tensor([index[tuple(each.token_ids)] for each in answers])
    assert_fits(outcomes, torch.tensor(list(joint.values()), dtype=torch.float64))
