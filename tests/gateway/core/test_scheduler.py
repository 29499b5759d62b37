import pytest

from draftwire.v1.common_pb2 import ITEM_STATUS_OK, WorkerLoad
from draftwire.v1.target_pb2 import VerifyResponse, VerifyResult
from draftwire_gateway.batch import MAX_STEPS, Proposal, Rpc, StepResult
from draftwire_gateway.core.scheduler import Scheduler
from tests.support.sequences import sequence


def scheduler_with(*prompts, max_running=8, max_rows=10, **options):
    scheduler = Scheduler(max_running, max_rows)
    scheduler.waiting += (sequence(each, **options) for each in prompts)
    return scheduler


def schedule(scheduler, free=999, reserve=0, blocked=()):
    scheduler.retire()
    kv = WorkerLoad(free_kv_tokens=free, total_kv_tokens=999)
    return scheduler.schedule(kv, reserve, 999, blocked)


def run(scheduler, *answers, **options):
    """One round. Each answer is what the target then holds, and the tokens that it gave."""
    proposals = list(map(Proposal, schedule(scheduler, **options).sequences))
    results = [
        VerifyResult(
            outcome={"status": ITEM_STATUS_OK, "num_computed_tokens": held}, token_ids=token_ids
        )
        for held, *token_ids in answers
    ]
    return scheduler.commit(StepResult(0, proposals, Rpc(VerifyResponse(), 0, 0), results, {}))


def rows(batch):
    return [(each.start, each.end, each.needs_lookup) for each in batch.sequences]


def test_a_new_sequence_leaves_its_prompt_to_the_lookup():
    scheduler = scheduler_with(12, 3, 1)
    scheduler.waiting[0].expected_hit = 8
    batch = schedule(scheduler)
    assert rows(batch) == [(11, 12, True), (2, 3, True), (0, 1, False)]
    assert (batch.spare_rows, batch.expected_misses) == (7, 3 + 2)


def test_a_long_prompt_is_chunked_and_leaves_every_other_sequence_its_row():
    scheduler = scheduler_with(30, 3, 1)
    run(scheduler, [8], [1], [1, 5])
    assert rows(schedule(scheduler)) == [(8, 15, False), (1, 3, False), (1, 2, False)]


def passes_to_first_tokens(scheduler):
    """Plays a target with an empty prefix cache, which gives lookups their rows in order."""
    sequences, done = list(scheduler.waiting), {}
    number = 0
    while len(done) < len(sequences):
        number += 1
        batch, answers = schedule(scheduler, free=10**6), []
        spare = batch.spare_rows
        for each in batch.sequences:
            end = min(each.end, 1 + spare) if each.needs_lookup else each.end
            spare -= end - 1 if each.needs_lookup else 0
            answers.append([end, 5] if end == each.length else [end])
        for finished, output in run(scheduler, *answers, free=10**6):
            if output.token_ids:
                done[finished.id] = number
    return [done[each.id] for each in sequences]


@pytest.mark.parametrize("ahead", [[20_000], [20_000, 5000, 5000]])
def test_a_short_prompt_does_not_wait_for_the_long_ones_ahead_of_it(ahead):
    [alone] = passes_to_first_tokens(scheduler_with(1000, max_rows=100, max_tokens=1))
    *_, behind = passes_to_first_tokens(scheduler_with(*ahead, 1000, max_rows=100, max_tokens=1))
    assert behind <= 2 * alone + 2


def test_a_long_prompt_is_not_starved_and_equal_ones_go_in_turn():
    first, *rest = passes_to_first_tokens(
        scheduler_with(1000, *[500] * 7, max_rows=100, max_tokens=1)
    )
    assert first <= 2 * 11
    assert rest == sorted(set(rest))


def test_sequences_wait_in_order_for_a_place_and_for_kv():
    def admitted(scheduler, free):
        return len(schedule(scheduler, free).sequences)

    assert admitted(scheduler_with(1, 1, 1, max_running=2), 999) == 2
    assert admitted(scheduler_with(1, 1, 1, max_rows=2), 999) == 2
    assert admitted(scheduler_with(50, 500, 1), 200) == 1
    assert [admitted(scheduler_with(500), free) for free in (499, 500)] == [0, 1]
    assert admitted(scheduler_with(2000), 999) == 1  # For the target to refuse.


def test_a_stop_token_or_the_limit_finishes_a_sequence_and_releases_it():
    scheduler = scheduler_with(1, 1, 1, max_tokens=3, stop_token_ids=frozenset([9]))
    ids = [each.id for each in scheduler.waiting]
    outputs = run(scheduler, [2, 9, 5], [3, 5, 5, 5], [2, 5, 5])
    assert [output.is_last for _, output in outputs] == [True, True, False]
    assert rows(schedule(scheduler)) == [(2, 3, False)]
    assert scheduler.take_released() == ids[:2]


def test_steps_end_with_the_shortest_answer_or_when_freed_kv_may_admit_another():
    assert schedule(scheduler_with(1)).max_steps == MAX_STEPS
    assert schedule(scheduler_with(1, max_tokens=5)).max_steps == 5
    scheduler = scheduler_with(1, 1, 900, stop_token_ids=frozenset([9]))
    run(scheduler, [1, 9], [1, 5], free=100)
    assert schedule(scheduler, free=100).max_steps == 1


def test_the_youngest_is_preempted_and_is_the_first_to_return():
    scheduler = scheduler_with(2, 3, 4, max_running=2)
    youngest = scheduler.waiting[1]
    run(scheduler, [2, 5], [3, 5])
    assert scheduler.make_room(kv_rank=0)
    assert (scheduler.waiting[0], scheduler.take_released()) == (youngest, [youngest.id])
    assert rows(schedule(scheduler))[1] == (3, 4, True)


def test_only_as_many_retained_sequences_give_way_as_the_next_one_needs():
    scheduler = scheduler_with(100, 100, 100, max_tokens=1)
    retained = list(scheduler.waiting)
    for each in retained:
        each.keeps_kv = True
    run(scheduler, *[[100, 5]] * 3)
    assert not schedule(scheduler, free=0).sequences
    assert not scheduler.take_released()
    scheduler.waiting.append(sequence(150))
    schedule(scheduler, free=0)
    assert scheduler.take_released() == [each.id for each in retained[:2]]


def test_rows_that_crashed_a_target_run_alone_until_they_have_passed():
    scheduler = scheduler_with(4, 4)
    run(scheduler, [4, 5], [4, 5])
    scheduler.note_crash(schedule(scheduler).sequences[:1], ran_alone=False)
    successor = Scheduler(8, 10)
    successor.waiting += scheduler.evict_all()
    assert rows(schedule(successor)) == [(3, 4, True), (4, 5, True)]
    run(successor, [4], [5, 5])
    for held in (5, 6):
        assert (len(schedule(successor).sequences), schedule(successor).is_isolated) == (1, True)
        run(successor, [held, 5])
    assert not schedule(successor).is_isolated


@pytest.mark.parametrize(("length", "expected"), [(3000, 3), (18, 6)])
def test_a_sequence_needs_no_more_of_the_window_group_than_its_window(length, expected):
    kv = WorkerLoad(free_kv_tokens=10**6, free_window_tokens=300, sequence_window_tokens=100)
    scheduler = scheduler_with(*[length] * 8)
    for _ in range(2):  # Those that have not run yet still count.
        assert len(scheduler.schedule(kv, 0, 999, ()).sequences) == expected


def test_a_sequence_waits_for_room_on_one_rank_and_only_a_full_rank_is_preempted():
    scheduler = scheduler_with(1, 1, 1, 200)
    kv = WorkerLoad(free_kv_tokens=999, total_kv_tokens=999, longest_free_kv_tokens=199)
    scheduler.schedule(kv, 0, 999, ())
    first, second, third = scheduler.running.values()
    first.kv_rank = second.kv_rank = 1
    assert scheduler.make_room(kv_rank=1)
    assert [*scheduler.running.values()] == [first, third]
