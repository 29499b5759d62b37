"""The several ways to say what an answer must match, each read as GenerateRequest's `structure`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from draftwire import openai_chat
from draftwire_gateway.entrypoints.http.common.fields import Items, JsonText, Object, SchemaText
from draftwire_gateway.errors import InvalidRequest

Choices = Annotated[Items[str], Field(min_length=1, max_length=10_000)]
# This pairs a field of GenerateRequest with its value, or with None if it was not given.
Structure = tuple[str, str | bool | None]

# Rust refuses some of the escapes that `re.escape` writes.
_SPECIAL = str.maketrans({each: "\\" + each for each in r"\.+*?()|[]{}^$#&-~"})


def one_of(choices: list[str] | None) -> str | None:
    return "|".join(choice.translate(_SPECIAL) for choice in choices) if choices else None


class NamedSchema(Object):
    labels = openai_chat.SCHEMA_LABELS
    neutral: ClassVar = dict.fromkeys(("type", "properties"), ())  # They belong in `schema`.

    text: JsonText = Field("{}", alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def structures(self) -> list[Structure]:
        schema = self.json_schema.text if self.json_schema else None
        try:
            return openai_chat.structures(self.type, schema)
        except ValueError as error:
            raise InvalidRequest.of("response_format.json_schema", str(error)) from error


class StructuredOutputs(Object):
    neutral: ClassVar = {
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: SchemaText | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    def structures(self) -> list[Structure]:
        return [
            ("json_object", self.json_object or None),
            ("json_schema", self.json_schema),
            ("regex", self.regex),
            ("regex", one_of(self.choice)),
            ("grammar", self.grammar),
        ]
