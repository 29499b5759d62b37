"""Requests to send, and the oracle for their answers."""

from weakref import WeakKeyDictionary

_PLAIN_OUTCOMES = WeakKeyDictionary()  # By client, and then by request.


def mixed_requests(rng, count, *, longest_prompt=200, most_tokens=60):
    requests = []
    for _ in range(count):
        # Few distinct tokens, so that lookup finds matches.
        prompt = rng.choices(range(1, rng.choice([4, 300])), k=rng.randint(1, longest_prompt))
        options = {
            "max_tokens": rng.randint(1, most_tokens),
            "temperature": rng.choice([0, 0.7, 1.2]),
            "top_k": rng.choice([0, 8]),
            "top_p": rng.choice([1, 0.8]),
            "seed": rng.getrandbits(64),
        }
        requests.append((prompt, options))
    return requests


def any_request(rng, prefixes):
    """Uses each option now and then. Its prompt often starts like an earlier one."""
    [(prompt, options)] = mixed_requests(rng, 1, longest_prompt=60, most_tokens=40)
    prefix = rng.choice(prefixes)
    prefixes.append(prompt := (prefix[: rng.randint(0, len(prefix))] + prompt)[:150])
    rare = {
        "min_p": rng.choice([0.05, 0.5]),
        "repetition_penalty": rng.choice([0.7, 1.3]),
        "frequency_penalty": rng.uniform(-2, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "logit_bias": {rng.randrange(330): rng.uniform(-9, 6) for _ in range(40)},
        "n": rng.randint(2, 3),
        "logprobs": rng.choice([0, 3, 20]),
        "echo": True,
        "stop": rng.sample("aeiou", 2),
        "stop_token_ids": rng.sample(range(330), 20),
        "num_speculative_tokens": rng.randint(0, 3),
    }
    if rng.random() < 0.3:
        options |= rng.choice([{"json_object": True}, {"regex": "[a-z ]{3,60}[0-9]"}])
    else:
        rare |= {"ignore_eos": True, "min_tokens": rng.randint(1, options["max_tokens"])}
    return prompt, options | {name: value for name, value in rare.items() if rng.random() < 0.25}


def assert_same_as_plain(client, plain, requests):
    """Sends the requests all at once, and compares each with plain decoding of it alone."""
    answers = [client.generate(prompt, **options) for prompt, options in requests]
    for answer in answers:
        answer.wait()
    for answer, (prompt, options) in zip(answers, requests, strict=True):
        assert outcome(answer) == plain_outcome(plain, prompt, options)
    return answers


def plain_outcome(plain, prompt, options):
    """Decodes a request only once, however many ways of speculating are held against it."""
    known, request = _PLAIN_OUTCOMES.setdefault(plain, {}), repr((prompt, options))
    if request not in known:
        known[request] = outcome(plain.generate(prompt, **options).wait())
    return known[request]


def outcome(stream):
    """All that must not depend on how the answer was computed."""
    return stream._events.get("echo"), [
        (c.token_ids, c.reasoning, c.text, c.logprobs, calls_of(c), c.finish.reason, c.finish.usage)
        for c in stream.choices
    ]


def calls_of(choice):
    return [(call.name, call.arguments) for call in choice.tool_calls]
