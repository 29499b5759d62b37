"""Requests to send, and the oracle for their answers."""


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


def assert_same_as_plain(client, plain, requests):
    """Sends the requests all at once, and compares each with plain decoding of it alone."""
    answers = [client.generate(prompt, **options) for prompt, options in requests]
    for answer in answers:
        answer.wait()
    for answer, (prompt, options) in zip(answers, requests, strict=True):
        expected = plain.generate(prompt, **options).wait()
        assert (answer.token_ids, answer.text) == (expected.token_ids, expected.text)
        assert answer.finish.reason == expected.finish.reason
        assert answer.finish.usage == expected.finish.usage
    return answers
