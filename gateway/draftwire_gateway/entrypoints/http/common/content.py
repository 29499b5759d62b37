"""The parts of a message or of a tool's result, each read as the text that the model sees."""

import base64
import codecs
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from draftwire.openai_chat import PART_LABELS, TEXT_PART_TYPES, media_note
from draftwire_gateway.entrypoints.http.common.fields import (
    Items,
    Object,
    Opaque,
    as_parts,
    by_type,
)
from draftwire_gateway.errors import InvalidRequest

_MEDIA_FILE = re.compile(r"data:(image|audio|video)/|pdf$", re.IGNORECASE)
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Older versions of Claude Code and Codex return such a result, and send its media after it.
_ANNOUNCEMENTS = ("PDF file read:", "PDF pages extracted:", "attached local image path")


class TextPart(Object):
    labels = PART_LABELS

    type: str
    text: str


class MediaNote(TextPart):
    """Tells the model that media was left out."""


class Part(Object):
    """A part that is not plain text."""

    type: str

    def as_text(self) -> TextPart:
        return MediaNote(type=self.type, text=media_note(self.type))


class Media(Part, Opaque):
    pass


class Refusal(TextPart):
    text: str = Field(alias="refusal")


class ToolReference(Part):
    tool_name: str

    def as_text(self) -> TextPart:
        return TextPart(type=self.type, text=f"The tool {self.tool_name} is available.")


class InputFile(Part):
    labels = frozenset({"detail", "file_id", "file_url"})

    type: str = "file"
    file_data: str = ""
    filename: str = ""

    def as_text(self) -> TextPart:
        """Clients give source code all kinds of media types, or none, so its bytes decide."""
        header, _, encoded = self.file_data.rpartition(";base64,")
        if self.file_data and not _MEDIA_FILE.search(header or self.filename):
            with suppress(ValueError):
                data = base64.b64decode(encoded.encode().translate(None, b" \t\r\n"), validate=True)
                text = data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig")
                if "\0" not in text:
                    return TextPart(type=self.type, text=_headed(text, File=self.filename))
        return super().as_text()


class ChatFile(Part):
    file: InputFile

    def as_text(self) -> TextPart:
        return self.file.as_text()


# A part that is not plain text is replaced by its text as soon as it is parsed.
AS_TEXT = AfterValidator(lambda part: part.as_text() if isinstance(part, Part) else part)

_TEXT: dict[str, type[Object]] = {**dict.fromkeys(TEXT_PART_TYPES, TextPart), "refusal": Refusal}
_MEDIA = dict.fromkeys(("*image*", "*audio*", "*video*", "container_upload"), Media)
Content = Annotated[Items[Annotated[TextPart, by_type(_TEXT)]], BeforeValidator(as_parts)]


class PlainSource(Object):
    labels = frozenset({"media_type"})

    type: Literal["text"]
    data: str


class BlockSource(Object):
    type: Literal["content"]
    content: Annotated[
        Items[Annotated[TextPart, by_type(_TEXT | _MEDIA), AS_TEXT]], BeforeValidator(as_parts)
    ]


class Titled(Part):
    labels = frozenset({"citations"})  # It allows citations, and an answer has none.

    title: str = ""


class Document(Titled):
    source: Annotated[Object, by_type({"text": PlainSource, "content": BlockSource, "*": Media})]
    context: str = ""

    def as_text(self) -> TextPart:
        kind = TextPart
        match self.source:
            case PlainSource(data=text):
                pass
            case BlockSource(content=parts):
                text = joined(parts)
                kind = MediaNote if any(isinstance(p, MediaNote) for p in parts) else TextPart
            case _:
                return super().as_text()
        return kind(type=self.type, text=_headed(text, Title=self.title, Context=self.context))


class SearchResult(Titled):
    source: str
    content: Content

    def as_text(self) -> TextPart:
        text = _headed(joined(self.content), Title=self.title, Source=self.source)
        return TextPart(type=self.type, text=text)


PARTS = _TEXT | {
    "document": Document,
    "search_result": SearchResult,
    "tool_reference": ToolReference,
    "input_file": InputFile,
    "file": ChatFile,
    **_MEDIA,
}
# Whatever a tool returns is accepted, since a refusal would fail every later turn too.
MixedContent = Annotated[
    Items[Annotated[TextPart, by_type(PARTS | {"*": Media}), AS_TEXT]], BeforeValidator(as_parts)
]


def joined(parts: Iterable[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


class MediaCheck:
    """Takes a history in order, and refuses the media that no tool returned."""

    def __init__(self) -> None:
        self._is_announced = False

    def result(self, parts: Iterable[TextPart]) -> None:
        self._is_announced |= any(part.text.startswith(_ANNOUNCEMENTS) for part in parts)

    def part(self, part: object, path: str) -> None:
        if not isinstance(part, MediaNote):
            self._is_announced = False
        elif not self._is_announced:
            problem = "is not supported here, since this server reads only text"
            raise InvalidRequest(
                f"{path}.type: {part.type[:100]!r} {problem}",
                param=f"{path}.type",
                cause=f"an image or other media {problem}",
            )

    def content(self, parts: Iterable[object], path: str) -> None:
        for index, part in enumerate(parts):
            self.part(part, f"{path}.content[{index}]")


def _headed(text: str, **headers: str) -> str:
    return "".join(f"{name}: {value}\n" for name, value in headers.items() if value) + text
