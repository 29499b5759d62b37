"""The sampling oracle: transformers' logits processors, and a chi-square test against them."""

import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


def transformers_distribution(logits, temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, logits[None].double())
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
