"""What the schemas are made of: strict objects, and values that fit the protos' fields."""

import io
import json
from collections.abc import Mapping
from functools import cache
from typing import Annotated, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from draftwire.openai_chat import CACHE_HINTS
from draftwire_gateway.inputs.json_text import MAX_JSON_BYTES

Item = TypeVar("Item")

MAX_UINT32 = 2**32 - 1

REQUEST_LABELS = frozenset(
    [
        "client_metadata",
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "session_id",
        "user",
    ]
)


class Object(BaseModel):
    """Null means the same as leaving a field out. No other value is accepted and ignored."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    # Options that we lack, each with the values that ask for nothing.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}
    # Fields that only label a request, and could not change its answer.
    labels: ClassVar[frozenset[str]] = frozenset()
    # What to say of a refused field, where there is more to say than that it is not supported.
    reasons: ClassVar[dict[str, str]] = {}
    # Fields whose null differs from their default.
    nullable: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_we_lack(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        known = _field_names(cls)
        kept = {}
        for name, value in given.items():
            if name in known:
                if value is not None or name in cls.nullable:
                    kept[name] = value
            elif name in cls.labels or name in CACHE_HINTS:
                continue
            elif not (value is None or value in cls.neutral.get(name, ())):
                problem = cls.reasons.get(name, "this field is not supported")
                if name in cls.neutral:
                    problem += f", except as {json.dumps(cls.neutral[name][0])}"
                raise unsupported(name, problem)
        return kept


def unsupported(field: str, problem: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported", "{problem}", {"field": field, "problem": problem})


def by_type(schemas: Mapping[str, type[Object]], default: str = "") -> PlainValidator:
    """Reads an object by the schema for its `type`, and refuses any other type by name."""

    def validate(given: object) -> Object:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        kind = given.get("type") or default
        if not isinstance(kind, str) or kind not in schemas:
            problem = f"{str(kind)[:100]!r} is not supported here, only {', '.join(schemas)}"
            raise unsupported("type", problem)
        return schemas[kind].model_validate({**given, "type": kind})

    return PlainValidator(validate)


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
    # Piece by piece, which unlike `dumps` lets go of the GIL and can stop early. A number such as
    # 1e999 was parsed as infinity, and is a ValueError here.
    text = io.StringIO()
    for piece in json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(value):
        text.write(piece)
        if text.tell() > MAX_JSON_BYTES:
            raise ValueError(f"Input may have {MAX_JSON_BYTES} bytes")
    return text.getvalue()


def _schema_text(value: object) -> str:
    return value if isinstance(value, str) else _json_text(value)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


# Without fail_fast, a million bad items would make a million errors.
Items = Annotated[list[Item], Field(fail_fast=True)]
TokenIds = Items[Annotated[int, Field(ge=0, le=MAX_UINT32)]]
Strings = Annotated[Items[str], BeforeValidator(_listed)]
Count = Annotated[int, Field(ge=0, le=MAX_UINT32), BeforeValidator(_whole)]
TopK = Annotated[int, Field(ge=-1, le=MAX_UINT32), BeforeValidator(_whole)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(_whole)]
# An object, kept as JSON text.
JsonText = Annotated[str, PlainValidator(_json_text)]
SchemaText = Annotated[str, PlainValidator(_schema_text)]
