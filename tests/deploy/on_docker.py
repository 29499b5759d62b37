"""Runs docker-compose.yml on a Docker engine, for `make test-compose`.

It needs only Python's own library, and makes its requests from inside the containers, so the engine
may be remote. COMPOSE is the command that runs compose.
"""

import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

PROJECT = f"draftwire-test-{secrets.token_hex(4)}"
COMPOSE = [
    *shlex.split(os.getenv("COMPOSE", "docker compose")),
    *("--project-name", PROJECT, "--profile", "loadtest"),
]
SERVICES = ("target", "draft", "gateway")
# Port 0 takes any free one, so a cluster that is already up is not disturbed.
SETTINGS = {
    "HTTP_PORT": "0",
    "GRPC_PORT": "0",
    "DRAFTWIRE_API_KEY": secrets.token_hex(8),
    "DRAFTWIRE_CONCURRENCY": "2",
    "DRAFTWIRE_NUM_PROMPTS": "2",
    "DRAFTWIRE_MAX_TOKENS": "8",
    "OTEL_TRACES_SAMPLER": "always_off",  # The test starts no Jaeger.
}

# Streams two answers at once. Prints a line when both have begun, and another with their texts.
STREAM = """
import itertools, json, os, draftwire
client = draftwire.Client("gateway:50051", api_key=os.environ["DRAFTWIRE_API_KEY"])
options = {"max_tokens": 96, "ignore_eos": True, "temperature": 1, "seed": 1}
streams = [client.generate(prompt, **options) for prompt in ("Once upon a time", "A hash table")]
print([next(iter(each)).text for each in streams], flush=True)
print(json.dumps([each.wait().text for each in streams]))
"""
# Docker restarts a service that dies, but not one that `docker kill` ended.
KILL_ON_INPUT = """
import psutil
[service] = psutil.Process(1).children()
print(flush=True)
input()
service.kill()
"""
READ_STATE = """
import json, os, re, urllib.request, draftwire
key = os.environ["DRAFTWIRE_API_KEY"]
info = draftwire.Client(api_key=key).info()
request = urllib.request.Request("http://127.0.0.1:8000/metrics")
request.add_header("Authorization", f"Bearer {key}")
metrics = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode()
moved = float(re.search(r"^draftwire_moved_requests_total.* (.+)$", metrics, re.M)[1])
print(json.dumps({"targets": info.targets, "drafters": info.drafters, "moved": moved}))
"""


def compose(*arguments, check=True):
    subprocess.run([*COMPOSE, *arguments], check=check)


@contextmanager
def python_in(service, source, replica=1):
    command = [*COMPOSE, "exec", "-T", f"--index={replica}", service, "python", "-c", source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
            process.communicate(timeout=300)
        finally:
            process.kill()


def gateway_states(replicas):
    states = []
    for replica in range(1, replicas + 1):
        with python_in("gateway", READ_STATE, replica) as process:
            states.append(json.loads(process.stdout.readline()))
    return states


def bring_up(replicas):
    scales = [f"--scale={service}={replicas}" for service in SERVICES]
    compose("up", "--no-build", "--wait", *scales, *SERVICES)
    for _ in range(30):
        states = gateway_states(replicas)
        if all(each["targets"] == each["drafters"] == replicas for each in states):
            return
        time.sleep(1)
    raise AssertionError(f"the gateways do not all see {replicas} of each worker: {states}")


def stream(once_begun=lambda: None):
    with python_in("gateway", STREAM) as client:
        assert client.stdout.readline(), "the answers did not begin"
        once_begun()
        texts = client.stdout.readline()
    assert texts, "the answers did not end"
    return json.loads(texts)


def stream_while_a_target_dies(replicas):
    def count_moved():
        return sum(each["moved"] for each in gateway_states(replicas))

    moved_before = count_moved()
    with python_in("target", KILL_ON_INPUT, replica=replicas) as killer:
        assert killer.stdout.readline(), "the target's process was not found"
        texts = stream(once_begun=lambda: os.write(killer.stdin.fileno(), b"\n"))
    assert count_moved() > moved_before, "the target died with no answer under way"
    return texts


def check():
    print("Building", flush=True)
    compose("build", "target")  # The other services' builds then come from the cache.
    compose("build")
    expected = None
    for replicas in (1, 2):
        print(f"Streaming from {replicas} of each service, and killing a target", flush=True)
        bring_up(replicas)
        expected = expected or stream()
        assert all(expected), f"an answer is empty: {expected}"
        texts = stream_while_a_target_dies(replicas)
        assert texts == expected, f"the text changed from {expected} to {texts}"
    print("Load testing", flush=True)
    compose("up", "--no-build", "--no-deps", "--exit-code-from=loadtest", "loadtest")
    with tempfile.TemporaryDirectory() as folder:
        compose("cp", "loadtest:/reports/loadtest.html", folder)
        report = Path(folder, "loadtest.html").read_text("utf-8")
    assert "2 at once" in report, "the load report has no results"


def main():
    os.chdir(Path(__file__).parents[2])
    os.environ.update(SETTINGS)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        check()
    except Exception:
        compose("logs", "--tail=40", check=False)
        raise
    finally:
        compose("down", "--volumes", "--timeout=1")
        # `down --rmi` misses the images of Docker's older builder, which does not label them.
        images = [f"{PROJECT}-{service}" for service in (*SERVICES, "loadtest")]
        subprocess.run(["docker", "image", "rm", "--force", *images], check=True)
    print("Compose passed")


if __name__ == "__main__":
    main()
