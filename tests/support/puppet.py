"""A served model whose answers a test writes, in the syntax of a real chat template.

The checkpoint in tests/support/scripted.py sees only its last token, which a real template makes
the same at every step. Here the script sets the logits instead, and all else runs as it is.
"""

import re
from dataclasses import dataclass, field

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from draftwire_engine.engine import Engine
from draftwire_gateway.inputs import processor
from tests.support.checkpoints import random_llama, save
from tests.support.processes import ROOT

_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|<\|[\w\"]+>|<\w+\|>")
_TAG = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


@dataclass
class Answer:
    thought: str
    text: str = ""
    calls: list[tuple[str, dict]] = field(default_factory=list)


def save_puppet(folder, template, eos, context):
    """Its tokenizer learns from the docs, so that an agent's prompt has about its real length."""
    bpe = ByteLevelBPETokenizer()
    bpe.train(sorted(map(str, ROOT.glob("docs/*.md"))), vocab_size=8000, show_progress=False)
    bpe.add_special_tokens(sorted(set(_SPECIAL_TOKEN.findall(template))))
    bpe.add_tokens(sorted(set(_TAG.findall(template))))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token=eos, chat_template=template
    )
    model = random_llama(
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        max_position_embeddings=context,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
    )
    save(model, folder, corpus=None)
    tokenizer.save_pretrained(folder)
    return tokenizer


def written(tokenizer, answer):
    """What the model writes for `answer`, according to transformers and the template."""
    question = [{"role": "user", "content": "Go."}]
    message = {
        "role": "assistant",
        "reasoning_content": answer.thought,
        "content": answer.text,
        "tool_calls": [{"function": {"name": n, "arguments": a}} for n, a in answer.calls],
    }
    before = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    after = tokenizer.apply_chat_template([*question, message], tokenize=False)
    assert after.startswith(before)
    return after.removeprefix(before).partition(tokenizer.eos_token)[0]


def play(monkeypatch, tokenizer, script):
    """`script` takes a request's chat and its prompt's token ids, and returns the model's text."""
    following = {}  # The next token, by the last one's position and id.
    validate, forward = processor.validate, Engine.forward

    def planning(message, *arguments):
        request = validate(message, *arguments)
        text = script(message.chat, request.prompt) + tokenizer.eos_token
        tokens = [request.prompt[-1], *tokenizer.encode(text)]
        following.update(zip(enumerate(tokens, len(request.prompt) - 1), tokens[1:], strict=False))
        return request

    def steered(engine, batch, aux_layers):
        logits, states = forward(engine, batch, aux_layers)
        positions, tokens = batch.positions.tolist(), batch.token_ids.tolist()
        for output, row in enumerate(batch.output_rows.tolist()):
            logits[output, following.get((positions[row], tokens[row]), 0)] += 1000
        return logits, states

    monkeypatch.setattr(processor, "validate", planning)
    monkeypatch.setattr(Engine, "forward", steered)
