"""What the schemas are made of: strict objects, and values that fit the protos' fields."""

import io
import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Annotated, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError, to_json

from draftwire.openai_chat import CACHE_HINTS
from draftwire_gateway.entrypoints.http.common.near_miss import (
    MAX_IGNORED_NAMES,
    MAX_NAME_LENGTH,
    MISPLACED,
    near_miss,
)
from draftwire_gateway.inputs.json_text import MAX_JSON_BYTES

Item = TypeVar("Item")

MAX_UINT32 = 2**32 - 1

# Validation gathers the kind and name of each input that it ignores. It is pydantic's context.
Ignored = set[tuple[str, str]]


class Object(BaseModel):
    """Null means the same as leaving a field out. An unknown field is reported and dropped."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    # We lack these options, so each is refused unless it has a value that asks for nothing.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}
    # These fields are labels or hints. An answer is right without them, so they are dropped.
    labels: ClassVar[frozenset[str]] = frozenset()
    # These fields ask for tools that only a provider can run.
    provider_tools: ClassVar[frozenset[str]] = frozenset()
    # A refusal of one of these fields says more than that it is not supported.
    reasons: ClassVar[dict[str, str]] = {}
    # For these fields, null differs from the default.
    nullable: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, given: object, info: ValidationInfo) -> object:
        if not isinstance(given, dict):
            return given
        known = _field_names(cls)
        kept = {}
        for name, value in given.items():
            if name in known:
                if value is not None or name in cls.nullable:
                    kept[name] = value
            elif value is not None:
                cls._check_extra(name, value, info)
        return kept

    @classmethod
    def _check_extra(cls, name: str, value: object, info: ValidationInfo) -> None:
        if name in cls.labels or name in CACHE_HINTS or value in cls.neutral.get(name, ()):
            return
        if name in cls.provider_tools:
            _ignore(info, "tool", name)
        elif name in cls.neutral or name in MISPLACED:
            problem = cls.reasons.get(name, "this field is not supported")
            if allowed := cls.neutral.get(name):
                problem += f", except as {json.dumps(allowed[0])}"
            raise unsupported(name, problem)
        elif meant := _meant(cls, name[:MAX_NAME_LENGTH]):
            raise unsupported(name, f"there is no such field; did you mean {meant}?")
        else:
            _ignore(info, "field", name)


class Opaque(Object):
    """Its other fields are dropped without a check or a report."""

    @classmethod
    def _check_extra(cls, name: str, value: object, info: ValidationInfo) -> None:
        pass


class LeftOut(Opaque):
    """A tool that only a provider can run, or a trace of one in a history."""

    type: str

    @model_validator(mode="after")
    def _report(self, info: ValidationInfo) -> Self:
        _ignore(info, "tool", self.type)
        return self


def unsupported(field: str, problem: str, given: str = "") -> PydanticCustomError:
    """`given` is the client's own text, which the message quotes and the log does not."""
    details = {"field": field, "problem": problem, "given": given[:MAX_NAME_LENGTH]}
    return PydanticCustomError("unsupported", "{problem}", details)


def by_type(schemas: Mapping[str, type[Object]], default: str = "") -> PlainValidator:
    """Reads an object by the schema for its `type`, and refuses any other type by name.

    A key may be a shell pattern, and the first that matches counts.
    """
    names = ", ".join(n for n, each in schemas.items() if "*" not in n and each is not LeftOut)

    def validate(given: object, info: ValidationInfo) -> Object:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        kind = given.get("type") or default
        if not (isinstance(kind, str) and 0 < len(kind) <= MAX_NAME_LENGTH):
            raise unsupported("type", f"input should be one of {names}")
        if not (key := kind if kind in schemas else _first_match(kind, schemas)):
            raise unsupported("type", f"is not supported here, only {names}", kind)
        return schemas[key].model_validate({**given, "type": kind}, context=info.context)

    return PlainValidator(validate)


def word_or(words: Iterable[str], validator: PlainValidator) -> PlainValidator:
    """Reads a field that is either one of some words or an object."""
    words = tuple(words)

    def validate(given: object, info: ValidationInfo) -> object:
        if isinstance(given, dict):
            return validator.func(given, info)  # type: ignore[call-arg]
        if given not in words:
            raise ValueError(f"Input should be {', '.join(map(repr, words))} or an object")
        return given

    return PlainValidator(validate)


def _first_match(kind: str, patterns: Iterable[str]) -> str | None:
    return next((each for each in patterns if "*" in each and fnmatchcase(kind, each)), None)


def _ignore(info: ValidationInfo, kind: str, name: str) -> None:
    if (ignored := info.context) is not None:
        ignored.add((kind, name[:MAX_NAME_LENGTH]))
        if len(ignored) > MAX_IGNORED_NAMES:
            raise ValueError(f"A request may have {MAX_IGNORED_NAMES} unknown fields")


@lru_cache(4096)
def _meant(schema: type[Object], name: str) -> str | None:
    return near_miss(name, sorted(_field_names(schema)))


def as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


@cache
def _field_names(schema: type[Object]) -> set[str]:
    return {field.alias or name for name, field in schema.model_fields.items()}


def _whole(value: object) -> object:
    """Some languages write every number as 16.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _json_text(value: object) -> str:
    if not isinstance(value, dict):
        raise ValueError("Input should be an object")
    # Unlike `dumps`, encoding piece by piece lets go of the GIL and can stop early. A number such
    # as 1e999 was parsed as infinity, and is a ValueError here.
    text = io.StringIO()
    for piece in json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(value):
        text.write(piece)
        if text.tell() > MAX_JSON_BYTES:
            raise ValueError(f"Input may have {MAX_JSON_BYTES} bytes")
    return text.getvalue()


def _schema_text(value: object) -> str:
    return value if isinstance(value, str) else _json_text(value)


def _arguments_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value).decode()


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


# Without fail_fast, a million bad items would make a million errors.
Items = Annotated[list[Item], Field(fail_fast=True)]
TokenIds = Items[Annotated[int, Field(ge=0, le=MAX_UINT32)]]
Strings = Annotated[Items[str], BeforeValidator(_listed)]
Count = Annotated[int, Field(ge=0, le=MAX_UINT32), BeforeValidator(_whole)]
TopK = Annotated[int, Field(ge=-1, le=MAX_UINT32), BeforeValidator(_whole)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(_whole)]
# These take a JSON object and keep it as text.
JsonText = Annotated[str, PlainValidator(_json_text)]
SchemaText = Annotated[str, PlainValidator(_schema_text)]
# An earlier call's arguments are whatever a model wrote, so they have no limit of their own.
Arguments = Annotated[str, PlainValidator(_arguments_text)]
