"""How each family marks its reasoning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningFormat:
    names: tuple[str, ...]  # vLLM's, for --reasoning-parser.
    signature: str  # What only this family's chat templates contain.
    open: str
    close: str
    # For an answer that is a series of messages, any of which may be reasoning.
    next_message: str = ""
    answer_header: str = ""
    other_framing: tuple[str, ...] = ()
    answer_tags: tuple[str, str] | None = None  # These surround an answer that follows a thought.

    @property
    def framing(self) -> tuple[str, ...]:
        """What is neither reasoning nor answer, wherever it stands."""
        return tuple(filter(None, (self.next_message, self.answer_header, *self.other_framing)))

    @property
    def literals(self) -> tuple[str, ...]:
        return (self.open, self.close, *self.framing)


THINK = ReasoningFormat(
    names=(
        *("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "holo2", "kimi_k2"),
        *("mimo", "minimax_m2", "nemotron_v3", "olmo3", "poolside_v1", "qwen3", "step3", "step3p5"),
    ),
    signature="think>",
    open="<think>",
    close="</think>",
)

REASONING_FORMATS = (
    ReasoningFormat(
        names=("openai_gptoss",),
        signature="<|channel|>analysis",
        open="<|channel|>analysis<|message|>",
        close="<|end|>",
        next_message="<|start|>assistant",
        answer_header="<|channel|>final<|message|>",
        other_framing=(
            "<|end|>",
            "<|return|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>final json<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
        ),
    ),
    ReasoningFormat(("gemma4",), "<channel|>", open="<|channel>thought", close="<channel|>"),
    ReasoningFormat(("mistral",), "[THINK]", open="[THINK]", close="[/THINK]"),
    ReasoningFormat(("seed_oss",), "seed:think>", open="<seed:think>", close="</seed:think>"),
    ReasoningFormat(
        names=("granite",),
        signature="<response></response>",
        open=THINK.open,
        close=THINK.close,
        answer_tags=("<response>", "</response>"),
    ),
    # Phi-4-mini-reasoning's template shows no sign of thinking but its system prompt.
    ReasoningFormat((), "Phi, an AI math expert", THINK.open, THINK.close),
    THINK,
)
