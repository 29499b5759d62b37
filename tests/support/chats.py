"""A gateway's view of a model that has only a tokenizer and a template, and no weights."""

from llguidance import LLMatcher

from draftwire.client.choice import Choice
from draftwire.client.options import build_request
from draftwire.sampling import SamplingOptions
from draftwire.v1.target_pb2 import TargetServiceInfoResponse, TextConfig
from draftwire_gateway.inputs.grammar import write_grammar
from draftwire_gateway.inputs.validation import validate
from draftwire_gateway.outputs.processor import OutputProcessor
from draftwire_gateway.served_model import ServedModel
from tests.support.checkpoints import EOS, train_tokenizer

HELLO = [{"role": "user", "content": "hello"}]
TEMPLATE = "{{ tools | length if tools }}{{ messages[-1].content }}[assistant]{{ opening }}"


def served(template=TEMPLATE, special=(), added=(), tool_use_template="", **parsers):
    tokenizer = train_tokenizer()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    text = TextConfig(
        tokenizer_json=tokenizer.to_str(),
        chat_template=template,
        tool_use_template=tool_use_template,
        eos_token_ids=[EOS],
        default_sampling=SamplingOptions().to_proto(),
    )
    info = TargetServiceInfoResponse(max_model_len=1 << 20, vocab_size=tokenizer.get_vocab_size())
    return ServedModel(info, text, **parsers)


def prompt_of(model, messages=HELLO, **options):
    return model.codec.decode(validate(build_request(messages, options), model).prompt)


def parsed(model, answer, messages=HELLO, *, run=1, **options):
    """What a client gets if the model writes `answer`, as text or ids, `run` tokens a round."""
    processor = OutputProcessor(validate(build_request(messages, options), model), model.codec)
    tokens = [*model.codec.encode(answer), EOS] if isinstance(answer, str) else answer
    choice = Choice()
    for start in range(0, len(tokens), run):
        if not processor.finish_reason:
            choice._add(processor.process(tokens[start : start + run]).chunk)
    choice.reason, choice.reasoning_tokens = processor.finish_reason, processor.reasoning_tokens
    return choice


def matcher_of(model, messages=HELLO, **options):
    message = build_request(messages, options)
    source = write_grammar(message, model, validate(message, model).parsing)
    matcher = LLMatcher(model.codec.vocabulary, source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(matcher, model, answer):
    """Goes by the masks, as a target does."""
    matcher = matcher.deep_copy()
    for token in [*model.codec.encode(answer), EOS]:
        if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
            return False
        matcher.consume_token(token)
    return True
