import pytest
import torch
from scipy.stats import chi2_contingency

from draftwire.sampling import SamplingOptions
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.kernels.reference.sampling import philox
from tests.support.distributions import assert_fits, transformers_distribution
from tests.support.engines import CPU, PLAIN


def test_philox_gives_the_published_known_answer():
    # From Random123's kat_vectors: the digits of pi as counter and key.
    counter = tuple(torch.tensor([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]))
    words = philox(counter, 0x299F31D0_A4093822)
    assert list(map(int, words)) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def draw(logits, options, seeds, positions):
    segments = [
        Segment(
            [0] * (position // 32 + 1),
            position,
            [0],
            PLAIN,
            SamplingOptions(*options[:3], seed, *options[3:]),
        )
        for seed, position in zip(seeds, positions, strict=True)
    ]
    rows = logits.expand(len(segments), -1).contiguous()
    return CpuOps().top_tokens(rows, build_batch(segments, CPU).sampling, 1)[0].flatten()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [(1, 0, 1), (0.6, 0, 1), (1.5, 12, 1), (1, 0, 0.8), (2, 30, 0.6), (1.5, 0, 0.9, 0.1)]
)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_samples_follow_transformers_distribution(options, varying):
    torch.manual_seed(0)
    logits, counting, fixed = torch.randn(201) * 2, range(8000), [7] * 8000
    seeds, positions = (counting, fixed) if varying == "seed" else (fixed, counting)
    assert_fits(
        draw(logits, options, seeds, positions), transformers_distribution(logits, *options)
    )


def test_neighbouring_positions_are_independent():
    first, second = (draw(torch.zeros(6), (1, 0, 1), range(8000), [p] * 8000) for p in (4, 5))
    assert chi2_contingency((first * 6 + second).bincount().view(6, 6)).pvalue > 1e-3
