"""Whatever the last release offered still works. docs/api.md says what is public."""

import json

import pytest

from draftwire import Client
from tests.released_surface import RELEASED, breaks, read_surface
from tests.support.services import eventually

SURFACE = json.loads(RELEASED.read_text())
# These breaks were made on purpose, and the changelog gives each one's upgrade step. The test fails
# on an entry that is no break, so the set is emptied when a release is recorded.
DELIBERATE = {
    "metrics > draftwire_drafted_ahead_total is gone",
    "commands > draftwire draft > argument 1 > default was 'ngram' and is 'auto'",
    "commands > draftwire run > --draft > default was 'ngram' and is 'auto'",
    "commands > draftwire serve > --draft > default was 'ngram' and is 'auto'",
}


def test_nothing_that_was_released_is_gone_or_changed(start, target, self_draft):
    workers = f"--target-address={target.address}", f"--draft-address={self_draft.address}"
    speculate = "--num-speculative-tokens=3", "--draft-timeout=30"
    gateway = start("gateway", *workers, *speculate, "--port=0", "--grpc-port=0")
    with Client(gateway.address) as client:
        eventually(lambda: client.info().drafter)
    current = read_surface(gateway.address, gateway.url, SURFACE["routes"])
    assert set(breaks(SURFACE, current)) == DELIBERATE


@pytest.mark.parametrize(
    ("released", "current", "complaint"),
    [
        ({"--a": {}}, {"--b": {}}, "--a is gone"),
        ({"twin": "A"}, {"twin": "B"}, "twin was 'A' and is 'B'"),
        ({"/a": ["GET", "POST"]}, {"/a": ["GET"]}, "/a > POST is gone"),
        ({}, {"--a": {"required": True}}, "--a is new and required"),
        ({"required": False}, {"required": True}, "required was False and is True"),
        ({"min": 0}, {"min": 1}, "min was 0 and is 1"),
        ({"max": 9}, {"max": 8}, "max was 9 and is 8"),
        ({"max": None}, {"max": 8}, "max was None and is 8"),
    ],
)
def test_a_break_is_named(released, current, complaint):
    assert list(breaks(released, current, ("x",))) == [f"x > {complaint}"]


def test_additions_and_looser_limits_pass():
    released = {"--a": {"choices": ["x"], "required": True, "min": 1, "max": 8}}
    looser = {"choices": ["x", "y"], "required": False, "min": 0, "max": None}
    assert not list(breaks(released, {"--a": looser, "--b": {"required": False}}))
