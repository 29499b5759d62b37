"""A GGUF's tokens, their types and their roles, with llama.cpp's defaults."""

from typing import Any

from gguf import TokenType

LEARNED = (TokenType.NORMAL, TokenType.BYTE)
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file seldom names every token that ends a turn, so llama.cpp too goes by their text.
_TURN_ENDS = {
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|end|>", "<|eot|>", "<|ifm|im_end|>", "<EOT>", "_<EOT>", "<end_of_utterance>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>"),  # gpt-oss and Solar Open
    *("<｜end▁of▁sentence｜>", "[EOS]", "[EOT]", "[e~["),  # DeepSeek, Kimi and MiniMax
}


class Vocabulary:
    def __init__(self, metadata: dict[str, Any]) -> None:
        self.keys = under("tokenizer.ggml.", metadata)
        self.tokens: list[str] = self.keys.get("tokens", [])
        kinds = self.keys.get("token_type") or [TokenType.NORMAL] * len(self.tokens)
        # Some converters type these as text. Those without bars, such as Qwen's </s>, can be text.
        markers = {each for each in _TURN_ENDS if each.startswith(("<|", "<｜"))}
        self.kinds: list[int] = [
            TokenType.CONTROL if kind == TokenType.NORMAL and token in markers else kind
            for token, kind in zip(self.tokens, kinds, strict=True)
        ]

    def id_of(self, role: str) -> int | None:
        """An id outside the vocabulary counts as absent."""
        default = _SENTENCEPIECE_IDS.get(role) if self.keys.get("model") == "llama" else None
        return next(iter(self.within([self.keys.get(f"{role}_token_id"), default])), None)

    def within(self, ids: list[int | None]) -> list[int]:
        return [each for each in ids if each is not None and 0 <= each < len(self.tokens)]

    def turn_ends(self) -> list[int]:
        by_text = {
            token: index
            for index, token in enumerate(self.tokens)
            if token in _TURN_ENDS and self.kinds[index] not in LEARNED
        }
        # In gpt-oss, <|end|> ends one message of several in a turn.
        if by_text.keys() & {"<|call|>", "<|calls|>"}:
            by_text.pop("<|end|>", None)
        if "<|tool_response>" in by_text:  # In Gemma 4, </s> is an HTML tag.
            by_text.pop("</s>", None)
        named = self.within([*map(self.id_of, _ENDING_ROLES), *self.keys.get("eos_token_ids", ())])
        return list(dict.fromkeys([*named, *by_text.values()]))


def under(prefix: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}
