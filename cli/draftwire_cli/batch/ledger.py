"""Decides which of a batch's requests are answered already, and which rows stay in its results.

An answer leaves the file only when a new answer with its custom_id takes its place.
"""

from collections.abc import Iterable

import click

from draftwire_cli.batch.requests import Batch, BatchRequest
from draftwire_cli.batch.results import Row

ADAPTER = "adapter"  # This part of an identity is an adapter that is served as the model.


def require_same_model(answers: Iterable[Row], identity: dict[str, str]) -> None:
    for row in answers:
        # A row without this part is of a base model, in every release.
        earlier = {ADAPTER: ""} | (row.model or {})
        if parts := differences(earlier, {ADAPTER: ""} | identity):
            raise click.ClickException(
                f"the output has answers of a model that differs in its {parts}, so it is left as "
                "it is; to continue it, go back to that model and its flags, and to start anew, "
                "name another --output-file"
            )


def differences(earlier: dict[str, str], now: dict[str, str]) -> str:
    """A part that the earlier release did not record cannot differ."""
    parts = [name for name, digest in now.items() if earlier.get(name, digest) != digest]
    return " and ".join(parts).replace("_", " ")


class Ledger:
    def __init__(self, batch: Batch, rows: list[Row], current_ids: dict[str, str]) -> None:
        """`current_ids` maps the ids in a version 1 results file to today's ids."""
        self._batch = batch
        self._answers = {current_ids.get(x.id, x.id): x for x in rows if x.is_answer}
        self._failures = {row.id: row for row in rows if not row.is_answer}

    def pending(self, max_model_len: int | None) -> list[BatchRequest]:
        """Returns the unanswered requests, and those whose answer a shorter context cut off."""

        def is_done(row: Row | None) -> bool:
            if row is None or row.cut_at is None:
                return row is not None
            return max_model_len is not None and max_model_len <= row.cut_at

        requests = self._batch.requests
        return [x for x in requests if not x.fault and not is_done(self._answers.get(x.id))]

    def current_rows(self) -> list[Row]:
        """Returns a row for each request, in the input's order."""
        rows = (self._answers.get(x.id) or self._failures.get(x.id) for x in self._batch.requests)
        return [row for row in rows if row]

    def earlier_answers(self) -> list[Row]:
        """Returns the answers whose request has left the input, or changed and is unanswered."""
        answered = {each.id: each for each in self._batch.requests if each.id in self._answers}
        replaced = {each.custom_id for each in answered.values()}
        repeats = {each.id for each in self._batch.repeats}
        return [
            row
            for key, row in self._answers.items()
            if key not in answered and (key in repeats or row.custom_id not in replaced)
        ]
