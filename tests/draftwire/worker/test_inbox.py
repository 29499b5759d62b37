import threading
import time

from draftwire.v1.target_pb2 import VerifyRequest
from draftwire.worker.inbox import Inbox, PendingBatch
from draftwire_target.verify.modes import VerifyModes


def batch(stream, items=1, **fields):
    return PendingBatch(
        stream, VerifyRequest(items=[{}] * items, **fields), lambda _: None, VerifyModes()
    )


def inbox_with(*batches, most_items=4):
    inbox = Inbox(lambda requests: sum(len(each.items) for each in requests) <= most_items)
    for each in batches:
        inbox.put(each)
    return inbox


def streams(inbox):
    return [each.stream for each in inbox.take().batches]


def test_the_oldest_batch_shares_its_step_with_those_that_fit():
    inbox = inbox_with(batch(0, 2), batch(1, 3), batch(2, 2), batch(3, 1))
    assert [streams(inbox), streams(inbox)] == [[0, 2], [1, 3]]


def test_a_batch_that_is_alone_or_has_no_items_shares_nothing():
    inbox = inbox_with(
        batch(0, isolated={}), batch(1), batch(2, isolated={}), batch(3, 0), batch(4)
    )
    assert [streams(inbox) for _ in range(4)] == [[0], [1, 4], [2], [3]]


def test_an_ended_stream_is_reported_and_its_batch_never_runs():
    inbox = inbox_with(batch(0), batch(1))
    inbox.end_stream(0)
    assert inbox.take() == ([], [0], None)
    assert streams(inbox) == [1]
    inbox.close()
    assert inbox.take() is None


def answered(seconds):
    """An inbox whose last step, for streams 0 and 1, took so long."""
    inbox = inbox_with(batch(0), batch(1))
    inbox.note_step(inbox.take().batches, seconds)
    inbox.put(batch(0))
    return inbox


def test_a_step_waits_for_a_stream_that_is_about_due_and_serves_its_releases_meanwhile():
    inbox = answered(seconds=200)
    inbox.put(batch(1, items=0))
    assert streams(inbox) == [1]
    threading.Timer(0.05, inbox.put, [batch(1)]).start()
    assert streams(inbox) == [0, 1]


def test_it_stops_waiting_for_a_stream_that_does_not_come_or_has_ended():
    started = time.perf_counter()
    assert streams(answered(seconds=0.2)) == [0]
    assert time.perf_counter() - started >= 0.05
    inbox = answered(seconds=1e6)
    inbox.end_stream(1)
    assert [streams(inbox), streams(inbox)] == [[], [0]]
