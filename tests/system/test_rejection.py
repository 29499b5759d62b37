"""`--accept rejection` keeps the target's distribution."""

import pytest
import torch
from transformers import AutoTokenizer

from draftwire.sampling import SamplingOptions
from draftwire_engine.batch import Draws
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.kernels.reference.ops import ReferenceOps
from tests.support.checkpoints import EOS, random_llama, save
from tests.support.distributions import assert_fits_joint, joint_distribution, sample_many
from tests.support.drafters import Scripted
from tests.support.kernel_cases import sampling_of
from tests.support.workloads import assert_same_as_plain

PROMPT = [9, 8, 7]


@pytest.mark.parametrize("ops", [ReferenceOps(), CpuOps()], ids=["reference", "cpu"])
@pytest.mark.parametrize(
    ("children", "thresholds", "expected"),
    [
        (1, [0.19], [1, 0, 0, 0]),  # Token 0 passes below 0.1 / 0.5.
        (1, [0.21], [0, 0, 0.2, 0.8]),  # What p has beyond q is (0, 0, 0.1, 0.4).
        # The draft then has (0.75, 0.25) for tokens 1 and 2, and p has nothing for token 1.
        (2, [0.21, 0], [0, 0, 0, 1]),
    ],
)
def test_one_node_worked_by_hand(ops, children, thresholds, expected):
    p, q = torch.tensor([[0.1, 0.275, 0.225, 0.4]]), torch.tensor([0.5, 0.375, 0.125] + [0] * 29)
    thresholds = torch.tensor([thresholds + [0.0] * (32 - children)])
    draws = Draws(torch.arange(32)[None] % 4, q.log()[None], torch.tensor([children]), thresholds)
    residual = ops.residual_logits(p.log(), sampling_of([SamplingOptions(1)]), draws)
    assert residual.softmax(1)[0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def rough_draft(lasting_services, tmp_path_factory):
    """Far enough from the target that any bias towards it would show, and padded wider."""
    model = random_llama()
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.03
    model.resize_token_embeddings(384, mean_resizing=False)
    return lasting_services.draft(save(model, tmp_path_factory.mktemp("rough")))


@pytest.mark.parametrize("nodes", [2, 12], ids=["chain", "siblings"])
def test_four_tokens_follow_the_joint_distribution(
    services, precise_target, tiny, rough_draft, nodes
):
    client = services.gateway(
        precise_target, rough_draft, num_speculative_tokens=nodes, accept="rejection"
    )
    options = {"temperature": 1.5, "top_k": 4, "top_p": 0.8}
    # Room for whole trees, though only the first four tokens are compared.
    answers = sample_many(client, PROMPT, 2000, max_tokens=4 if nodes == 2 else 9, **options)
    counts = [each.finish.speculation for each in answers]
    assert sum(each.accepted_draft_tokens for each in counts) > 1000
    assert sum(each.acceptance_histogram[0] for each in counts if each.acceptance_histogram) > 300
    assert not any("draft_error" in each.fallback_rounds for each in counts)
    for each in answers:
        del each.token_ids[4:]
    assert_fits_joint(answers, joint_distribution(tiny, PROMPT, 4, **options))


def test_draws_that_a_grammar_forbids_leave_no_bias(services, target, tiny, rough_draft):
    client = services.gateway(target, rough_draft, num_speculative_tokens=8, accept="rejection")
    tokenizer, options = (
        AutoTokenizer.from_pretrained(tiny),
        {"temperature": 2, "top_k": 0, "top_p": 1},
    )
    # The draft is drawn to six digits, of which the grammar allows three.
    digits = tokenizer.convert_tokens_to_ids([*"123456"])
    shaped = {"regex": "[123]*", "logit_bias": dict.fromkeys(digits, 60) | {EOS: -100}}
    answers = sample_many(client, PROMPT, 1000, max_tokens=3, **shaped, **options)
    assert sum(each.finish.speculation.accepted_draft_tokens for each in answers) > 200
    assert_fits_joint(answers, joint_distribution(tiny, PROMPT, 3, digits[:3], **options))


@pytest.mark.usefixtures("full_size_passes")
def test_it_is_not_called_exact_though_greedy_text_and_lookup_stay_so(
    services, target, plain, tiny
):
    for drafter, temperature in ((tiny, 0), ("ngram", 1)):
        client = services.gateway(target, services.draft(drafter), accept="rejection")
        options = {"max_tokens": 99, "temperature": temperature, "seed": 1, "frequency_penalty": -2}
        [answer] = assert_same_as_plain(client, plain, [(PROMPT, options)])
        assert answer.finish.speculation.accepted_draft_tokens > 0
        assert not (answer.start.exact)
        assert not (client.info().exact)


@pytest.mark.parametrize(
    ("right", "stop_at", "counts"),
    [
        # One token from the prompt's pass, then trees of four nodes. The answer has six tokens.
        (4, None, (4, 4, 4, 6)),
        (4, 2, (4, 4, 2, 3)),  # The stop is the second draft token, so the bonus is lost.
        (2, None, (4 + 1, 2 + 1, 2 + 1, 6)),  # 1 + (2 + 1) + (1 + 1), the last tree cut to fit.
        (0, 2, (4 + 3, 0, 0, 3)),
    ],
)
def test_the_four_counts_worked_by_hand(services, target, plain, right, stop_at, counts):
    """With top_k = 1 the target's p is 1 or 0, so each draw is surely accepted or surely not."""
    truth = plain.generate(PROMPT, max_tokens=12).wait().token_ids
    draft = services.draft(Scripted(PROMPT + truth, right))
    client = services.gateway(target, draft, num_speculative_tokens=4, accept="rejection")
    stops = [] if stop_at is None else [truth[stop_at]]
    answer = client.generate(PROMPT, max_tokens=6, temperature=1, top_k=1, stop_token_ids=stops)
    assert answer.wait().token_ids == truth[: counts[3]]
    seen = answer.finish.speculation
    drafts = seen.proposed_draft_tokens, seen.accepted_draft_tokens, seen.emitted_draft_tokens
    assert (*drafts, answer.finish.usage.completion_tokens) == counts
