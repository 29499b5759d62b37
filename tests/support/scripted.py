"""A checkpoint that thinks, calls a tool, and answers once it has the result."""

from itertools import pairwise

import torch
from transformers import PreTrainedTokenizerFast

from tests.support.checkpoints import random_llama, train_tokenizer

THOUGHT, REMARK, ANSWER = "Look it up.", "One moment.", "It is sunny."
CALL = '\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'
_THINK = ["<think>", "Look it", " up.", "</think>"]
# Each piece is one token, and the model follows it with the next.
_SCRIPTS = [
    ["[ask]", *_THINK, "One", " moment.", "<tool_call>", CALL, "</tool_call>", "<eos>"],
    ["[tell]", "It is", " sunny.", "<eos>"],
]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% if reasoning_effort %}[effort {{ reasoning_effort }}]{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}"
    "[{{ m.role }}{{ m.tool_call_id }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '[tell]' if messages[-1].role == 'tool' or enable_thinking is false else '[ask]' }}"
    "{% endif %}"
)


def save_scripted(folder):
    """Its layers add nothing, so its logits depend on the last token alone."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=train_tokenizer(), eos_token="<eos>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens([piece for script in _SCRIPTS for piece in script[:-1]])
    model = random_llama(vocab_size=len(tokenizer), max_position_embeddings=2048)
    for name, weight in model.state_dict().items():
        if any(part in name for part in ("o_proj", "down_proj", "embed_tokens", "lm_head")):
            weight.zero_()
    steps = [pair for s in _SCRIPTS for pair in pairwise(tokenizer.convert_tokens_to_ids(s))]
    for channel, (token, following) in enumerate(steps):
        model.model.embed_tokens.weight[token, channel] = 1
        model.lm_head.weight[following, channel] = 10
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
