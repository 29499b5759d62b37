import os
import signal
import sys
import threading
import time

import pytest

from draftwire import Client
from draftwire.client.interrupts import Shielded, resend_lost_interrupts


@pytest.fixture
def ignored(monkeypatch):
    """pytest has a hook of its own, so the client's is installed anew."""
    monkeypatch.setattr(sys, "unraisablehook", (ignored := []).append)
    resend_lost_interrupts.cache_clear()
    return ignored


def test_ctrl_c_within_a_calls_finalizer_is_raised_afterwards(ignored, plain):
    def press_ctrl_c(frame, event, _):
        if frame.f_code.co_name == "__del__" and "grpc" in frame.f_code.co_filename:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    def drop_and_wait(streams):
        sys.setprofile(press_ctrl_c)
        streams.clear()
        time.sleep(5)

    with Client(plain.address) as client:
        streams = [client.generate("fox", max_tokens=1).wait()]
        with pytest.raises(KeyboardInterrupt):
            drop_and_wait(streams)
    assert not ignored


def test_ctrl_c_cannot_land_in_grpc_and_a_stream_can_be_read_on(plain):
    entered = set()

    def watch(frame, event, _):
        entered.add(frame.f_code.co_qualname)
        if frame.f_code.co_name == "result" and event == "call" and stream.token_ids:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    stream = plain.generate("fox", max_tokens=200)
    sys.setprofile(watch)
    plain.info()
    with pytest.raises(KeyboardInterrupt):
        stream.wait()
    assert entered.isdisjoint({"_Rendezvous.__next__", "_UnaryUnaryMultiCallable.__call__"})
    assert stream.wait().text == plain.generate("fox", max_tokens=200).wait().text


def test_a_thread_is_reused_but_never_waited_for():
    assert len({Shielded(threading.get_native_id).result() for _ in range(200)}) < 10
    gate = threading.Event()
    blocked = Shielded(lambda: gate.wait(10))
    Shielded(gate.set).result()
    assert blocked.result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_thread():
    Shielded(int).result()
    if not (child := os.fork()):
        signal.alarm(10)
        os._exit(Shielded(lambda: 7).result())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_other_exceptions_reach_the_earlier_hook(ignored):
    class Faulty:
        def __del__(self):
            raise LookupError

    resend_lost_interrupts()
    Faulty()
    assert [each.exc_type for each in ignored] == [LookupError]
