"""The parts of an OpenAI server's replies that a benchmark reads."""

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt


class ListedModel(BaseModel):
    id: str


class Models(BaseModel):
    data: list[ListedModel] = Field(min_length=1)


class Delta(BaseModel):
    content: str | None = None
    # Servers differ in their name for the reasoning field. Its tokens count as output.
    reasoning: str | None = None
    reasoning_content: str | None = None


class StreamedChoice(BaseModel):
    delta: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None

    @property
    def piece(self) -> str:
        if self.delta:
            return self.delta.content or self.delta.reasoning or self.delta.reasoning_content or ""
        return self.text or ""


class PromptDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None


class Usage(BaseModel):
    completion_tokens: NonNegativeInt
    prompt_tokens: NonNegativeInt = 0
    prompt_tokens_details: PromptDetails | None = None


class Acceptance(BaseModel):
    acceptance_histogram: tuple[NonNegativeInt, ...] = ()


class Rounds(BaseModel):
    rounds: NonNegativeInt
    draft_seconds: FiniteFloat
    verify_seconds: FiniteFloat
    simulated_acceptance: FiniteFloat = 0


class Metrics(BaseModel):
    speculative_decoding: Acceptance | None = None
    draftwire: Rounds | None = None


class Error(BaseModel):
    message: str


class Event(BaseModel):
    choices: list[StreamedChoice] | None = None
    usage: Usage | None = None
    metrics: Metrics | None = None
    error: Error | str | None = None

    @property
    def complaint(self) -> str | None:
        return self.error.message if isinstance(self.error, Error) else self.error
