"""Only a multimodal checkpoint's text model runs, so every API refuses an image."""

import pytest

from draftwire import DraftwireError

CHAT_IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:,"}
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [BLOCK]}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": [INPUT_IMAGE]}


def asked(part):
    return [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, part]}]


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/chat/completions", {"messages": asked(CHAT_IMAGE)}, "'image_url'"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "images": ["a"]}]}, "images"),
        ("/tokenize", {"messages": asked(CHAT_IMAGE)}, "'image_url'"),
        ("/v1/responses", {"input": asked(INPUT_IMAGE)}, "'input_image'"),
        ("/v1/responses", {"input": [OUTPUT]}, "'input_image'"),
        ("/v1/messages", {"messages": asked(BLOCK), "max_tokens": 1}, "'image'"),
        ("/v1/messages", {"messages": asked(RESULT), "max_tokens": 1}, "'image'"),
        ("/v1/messages/count_tokens", {"messages": asked(BLOCK)}, "'image'"),
    ],
)
def test_over_http(web, model, path, body, named):
    response = web.post(path, json=body | {"model": model})
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_in_the_python_client(gateway):
    with pytest.raises(DraftwireError, match=r"messages\[0\]\.content.*'image_url'"):
        gateway.generate(asked(CHAT_IMAGE)).wait()
