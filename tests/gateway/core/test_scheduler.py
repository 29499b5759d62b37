from types import SimpleNamespace

from draftwire_gateway.core.scheduler import Scheduler
from draftwire_gateway.core.sequence import Generation


class Prompt:
    target_held = 0
    suspected_rows = range(0)
    done = follows_sibling = awaits_masks = is_scoring_prompt = False
    evict = Generation.evict

    def __init__(self, length):
        self.tokens = [0] * length


def scheduler_with(*lengths, max_running=8, max_rows=10):
    scheduler = Scheduler(max_running, max_rows)
    scheduler.waiting += map(Prompt, lengths)
    return scheduler


def plan(scheduler, free):
    scheduler.admit(SimpleNamespace(free_kv_tokens=free, total_kv_tokens=999))
    return scheduler.plan()


def spans(turns):
    return [(turn.start, turn.end, turn.yields_tokens) for turn in turns]


def test_a_long_prompt_is_chunked_and_leaves_every_other_request_its_row():
    scheduler = scheduler_with(12, 3, 1)
    assert spans(plan(scheduler, 999)) == [(0, 8, False), (0, 1, False), (0, 1, True)]
    scheduler.running[0].target_held, scheduler.running[1].target_held = 8, 1
    assert spans(plan(scheduler, 999)) == [(8, 12, True), (1, 3, True), (0, 1, True)]


def test_requests_wait_in_order_for_a_place_and_for_kv():
    assert len(plan(scheduler_with(1, 1, 1, max_running=2), 999)) == 2
    assert len(plan(scheduler_with(1, 1, 1, max_rows=2), 999)) == 2
    assert len(plan(scheduler_with(50, 500, 1), 200)) == 1
    assert [len(plan(scheduler_with(500), free)) for free in (499, 500)] == [0, 1]
    assert len(plan(scheduler_with(2000), 999)) == 1  # For the target to refuse.


def test_the_youngest_is_preempted_and_is_the_first_to_return():
    scheduler = scheduler_with(2, 3, 4, max_running=2)
    plan(scheduler, 999)
    scheduler.running[1].target_held = 2
    preempted = scheduler.preempt_youngest()
    assert (len(preempted.tokens), preempted.target_held) == (3, 0)
    assert scheduler.waiting[0] is preempted
