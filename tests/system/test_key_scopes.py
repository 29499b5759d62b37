"""What one key's requests leave behind, another key cannot see."""

import httpx
import pytest

from draftwire import DraftwireError
from draftwire_gateway.inputs.validation import MAX_SALT_BYTES

KEYS = ["sk-a", "sk-b"]
TEXT = "the quick brown fox jumps over the lazy dog " * 3
CHAT = {"model": "", "messages": [{"role": "user", "content": TEXT}], "max_tokens": 1}


@pytest.fixture(scope="module")
def shared_target(lasting_services, tiny):
    return lasting_services.target(tiny)


@pytest.fixture
def hits(services):
    def hits(gateway, key, first_token, salt=None, converses=False):
        client = services.client(gateway.address, api_key=key)
        caller = client.converse() if converses else client
        prompt = [first_token, *range(10, 50)]
        answer = caller.generate(prompt, max_tokens=1, cache_salt=salt).wait()
        return answer.finish.cached_tokens > 0

    return hits


def test_the_cache_is_scoped_by_key_and_then_by_salt(services, shared_target, hits):
    one = services.gateway(shared_target, api_keys=KEYS)
    scopes = [("sk-a", None), ("sk-b", None), ("sk-a", "x"), ("sk-b", "x"), ("sk-a", "y")]
    assert not any(hits(one, key, 3, salt) for key, salt in scopes)
    other = services.gateway(shared_target, api_keys=["sk-c", *reversed(KEYS)])
    assert all(hits(other, key, 3, salt) for key, salt in scopes)
    assert not hits(other, "sk-c", 3)
    keyless = services.gateway(shared_target)
    assert not any(hits(keyless, None, 3, salt) for salt in (None, "x", "sk-a"))
    turns = [hits(one, key, 4, converses=True) for key in (*KEYS, "sk-a")]
    assert turns == [False, False, True]
    with pytest.raises(DraftwireError, match="cache_salt may have"):
        hits(one, "sk-a", 3, "x" * (MAX_SALT_BYTES + 1))


def test_a_conversation_keeps_its_salt(services, shared_target, hits):
    gateway = services.gateway(shared_target)
    conversation = gateway.converse()
    conversation.generate([6, *range(10, 50)], max_tokens=1, cache_salt="x").wait()
    assert conversation.generate([7], max_tokens=1).wait().finish.cached_tokens
    assert not hits(gateway, None, 6)


def test_sharing_across_keys_still_heeds_the_salt(services, shared_target, hits):
    gateway = services.gateway(shared_target, api_keys=KEYS, share_cache_across_keys=True)
    assert [hits(gateway, key, 5) for key in KEYS] == [False, True]
    assert not hits(gateway, "sk-b", 5, "x")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", {"prompt": [TEXT], "max_tokens": 1}),
        ("chat/completions", CHAT),
        ("responses", {"input": TEXT, "max_output_tokens": 16}),
        ("messages", CHAT),
    ],
)
def test_every_http_api_is_scoped(services, shared_target, path, body):
    keys = [f"sk-{path}-{each}" for each in "aba"]
    gateway = services.gateway(shared_target, api_keys=keys)
    cached = []
    for key in keys:
        headers = {"x-api-key": key} if path == "messages" else {"authorization": f"Bearer {key}"}
        usage = httpx.post(f"{gateway.url}/v1/{path}", json=body, headers=headers).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        cached.append(details["cached_tokens"] if details else usage["cache_read_input_tokens"])
    assert cached[0] == cached[1] == 0 < cached[2]
