import asyncio
import logging

from draftwire_gateway.fallback import Fallback
from draftwire_gateway.observability import fallbacks
from draftwire_gateway.observability.fallbacks import FallbackLog


def test_each_period_with_a_fallback_gets_one_line_and_a_fault_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(fallbacks, "_LOG_INTERVAL_SECONDS", 0)
    periods = [
        [[Fallback.DRAFT_LATE, None], [Fallback.DRAFT_LATE, Fallback.DOES_NOT_PAY]],
        [[None]],
        [[Fallback.DOES_NOT_PAY]],
    ]

    async def note_all():
        log = FallbackLog()
        for rounds in periods:
            for reasons in rounds:
                log.note(reasons)
            await asyncio.sleep(0.01)

    with caplog.at_level(logging.INFO, fallbacks.__name__):
        asyncio.run(note_all())
    assert [(r.levelname, r.message) for r in caplog.records if r.name == fallbacks.__name__] == [
        ("WARNING", "falling back: draft_late"),
        ("INFO", "3 of 4 rounds fell back: 2 draft_late, 1 does_not_pay"),
        ("INFO", "1 of 1 rounds fell back: 1 does_not_pay"),
    ]
