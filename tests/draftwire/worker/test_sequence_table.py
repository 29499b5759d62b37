from draftwire.v1 import common_pb2
from draftwire.worker import sequence_table


def look_up(table, stream, *lengths):
    lookups = [
        common_pb2.PrefixLookup(sequence_id=number, token_ids=[1] * length)
        for number, length in enumerate(lengths)
    ]
    return table.look_up(stream, lookups, restore=lambda _, token_ids, salt: len(token_ids))


def test_one_requests_lookups_read_only_so_many_tokens(monkeypatch):
    monkeypatch.setattr(sequence_table, "MAX_LOOKUP_TOKENS", 10)
    table = sequence_table.SequenceTable(max_length=6, vocab_size=2, on_release=lambda _: None)
    assert [outcome.num_computed_tokens for outcome in look_up(table, 0, 9, 5, 5)] == [6, 4, 0]


def test_sequences_are_limited_even_if_they_are_empty(monkeypatch):
    monkeypatch.setattr(sequence_table, "MAX_SEQUENCES", 2)
    table = sequence_table.SequenceTable(max_length=6, vocab_size=2, on_release=lambda _: None)
    ok, no_room = common_pb2.ITEM_STATUS_OK, common_pb2.ITEM_STATUS_NO_ROOM
    for _ in range(2):
        assert [outcome.status for outcome in look_up(table, 0, 0, 0, 0)] == [ok, ok, no_room]
    table.release_stream(0)
    assert look_up(table, 1, 0)[0].status == ok
