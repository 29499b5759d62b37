"""Real chat templates, read from trl's package."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from draftwire.client.options import build_request
from draftwire.sampling import SamplingOptions
from draftwire.v1.target_pb2 import TargetServiceInfoResponse, TextConfig
from draftwire_gateway.inputs.chat import render_chat
from draftwire_gateway.served_model import ServedModel


def model_with(template, **options):
    """It has no tokenizer, so it can only render."""
    text = TextConfig(
        chat_template=template,
        special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
        default_sampling=SamplingOptions().to_proto(),
    )
    return ServedModel(TargetServiceInfoResponse(), text, **options)


@cache
def real_model(name):
    if not (trl := find_spec("trl")):
        pytest.skip("`make install` brings trl, which has the templates")
    return model_with(
        Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    )


def rendered(model, messages, **options):
    request = build_request(messages, options)
    return render_chat(request.chat, model, request.json_schema)
