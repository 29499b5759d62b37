"""Reads prompt files: Spec-Bench's JSON Lines, or one prompt a line."""

import json
from dataclasses import dataclass
from pathlib import Path

import click

DEFAULT_PROMPTS = Path(__file__).with_name("default_prompts.jsonl")

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
# Spec-Bench reports MT-Bench's eight categories as one group.
_MT_BENCH = frozenset(
    ["writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"]
)


@dataclass(frozen=True)
class BenchPrompt:
    group: str
    text: str
    line: int

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.text}]


def read_prompts(path: Path, per_group: int | None = None) -> list[BenchPrompt]:
    """With `per_group`, takes that many from each group, evenly spaced through it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.ClickException(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise click.ClickException(f"{path} has NUL bytes, as UTF-16 does; save it as UTF-8")
    # splitlines() would also split at U+2028, which a JSON string may hold unescaped.
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines:
        raise click.ClickException(f"{path} has no prompts")

    if path.suffix.lower() in _JSON_SUFFIXES or lines[0][1].startswith('{"'):
        prompts = [_from_json(path, number, line) for number, line in lines]
    else:
        prompts = [BenchPrompt("prompts", line, number) for number, line in lines]
    return _sample(prompts, per_group) if per_group else prompts


def _from_json(path: Path, number: int, line: str) -> BenchPrompt:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too deep or too large")
        raise click.ClickException(
            f"{path}, line {number}: not one JSON object on one line ({cause})"
        ) from error
    fields = {key.lower(): value for key, value in record.items()} if type(record) is dict else {}
    match fields:
        case {"turns": [str(first_turn), *_]} if first_turn.strip():
            group = str(fields.get("category") or "prompts").strip().lower()
            return BenchPrompt("conversation" if group in _MT_BENCH else group, first_turn, number)
    raise click.ClickException(f'{path}, line {number}: expected {{"turns": ["a prompt", ...]}}')


def _sample(prompts: list[BenchPrompt], per_group: int) -> list[BenchPrompt]:
    groups: dict[str, list[BenchPrompt]] = {}
    for prompt in prompts:
        groups.setdefault(prompt.group, []).append(prompt)
    return [
        members[index * len(members) // count]
        for members in groups.values()
        for count in [min(per_group, len(members))]
        for index in range(count)
    ]
