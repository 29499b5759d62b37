"""Reads the public surface as a user meets it, and compares it with the last release's.

Run as a program, which `make released-surface` does, it rewrites released_surface.json.
"""

import asyncio
import inspect
import json
import re
import tempfile
import typing
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

import draftwire
from draftwire_cli.main import main
from tests.support import checkpoints
from tests.support.processes import ROOT, Process
from tests.support.services import eventually

RELEASED = Path(__file__).with_suffix(".json")
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__"}
# Users get the other classes from a client, so their constructors are internal.
CONSTRUCTED = (draftwire.Client, draftwire.AsyncClient, draftwire.DraftwireError, draftwire.LLM)
# Their values depend on the model, the traffic or a histogram's buckets.
OPEN_LABELS = {"model_name", "le", "position", "block_size", "num_gpu_blocks"}


def read_surface(address, url, paths):
    """Of the gateway at `address` and `url`, whose drafter must have connected."""
    return {
        "commands": read_commands(),
        "client": asyncio.run(read_client(address)),
        "routes": read_routes(url, paths),
        "metrics": read_metrics(url),
    }


def read_commands():
    commands = {"draftwire": main} | {f"draftwire {n}": c for n, c in main.commands.items()}
    return {name: dict(read_flags(command)) for name, command in commands.items()}


def read_flags(command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        info = parameter.to_info_dict()
        kind, default = info["type"], info["default"]
        facts = {
            "required": info["required"],
            "twin": info["envvar"],
            "default": default.name if isinstance(default, Path) else default,
            "takes": "nothing" if info.get("is_flag") else "a value",
            "repeats": info["multiple"] or None,
            "choices": kind.get("choices"),
        }
        facts = {name: value for name, value in facts.items() if value is not None}
        facts |= {end: kind[end] for end in ("min", "max") if end in kind}
        if parameter in arguments:
            yield f"argument {arguments.index(parameter) + 1}", facts
        else:
            yield from ((name, facts) for name in info["opts"] + info["secondary_opts"])


async def read_client(address):
    """From live objects, since attributes that __init__ sets are not on the class."""
    with draftwire.Client(address) as client, client.converse() as conversation:
        async with draftwire.AsyncClient(address) as aio, aio.converse() as aio_conversation:
            # These also give the per-position metrics their first samples.
            stream = client.generate("fox", max_tokens=30, n=2).wait()
            aio_stream = await aio.generate("fox", max_tokens=30).wait()
    error = draftwire.DraftwireError(None, "")
    objects = client, aio, conversation, aio_conversation, stream, aio_stream, stream.choices[1]
    llm = object.__new__(draftwire.LLM)  # It has only methods, and takes seconds to start.
    by_class = {type(each): each for each in (*objects, error, llm)}
    return {name: read_members(by_class[getattr(draftwire, name)]) for name in draftwire.__all__}


def read_members(instance):
    names = {name for name in dir(instance) if not name.startswith("_") or name in PROTOCOLS}
    names -= set(dir(Exception))
    if isinstance(instance, CONSTRUCTED):
        names.add("__init__")
    members = {}
    for name in names:
        member = inspect.getattr_static(instance, name)
        if inspect.isfunction(member):
            kind = "async method" if inspect.iscoroutinefunction(member) else "method"
            members[name] = {"is": kind, "parameters": dict(read_parameters(member))}
        else:
            members[name] = {"is": "attribute"}
    return members


def read_parameters(method):
    for position, each in enumerate(list(inspect.signature(method).parameters.values())[1:], 1):
        if typing.get_origin(each.annotation) is typing.Unpack:
            [options] = typing.get_args(each.annotation)
            for name in options.__annotations__:
                yield name, {"required": name in options.__required_keys__, "keyword": True}
        elif each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts = {"required": each.default is each.empty}
            if each.default is not each.empty:
                facts["default"] = repr(each.default)
            if each.kind != each.KEYWORD_ONLY:
                facts["position"] = position
            if each.kind != each.POSITIONAL_ONLY:
                facts["keyword"] = True
            yield each.name, facts


def read_routes(url, paths):
    with httpx.Client(base_url=url, trust_env=False) as http:
        models = http.get("/v1/models").json().get("data", [{"id": "unknown"}])

        def answers(method, path):
            status = http.request(method, path.replace("ID", models[0]["id"])).status_code
            return status not in (404, 405)

        return {path: [each for each in METHODS if answers(each, path)] for path in paths}


def read_metrics(url):
    metrics = {}
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text):
        for sample in family.samples:
            if not sample.name.endswith("_created"):
                entry = metrics.setdefault(sample.name, {"type": family.type, "labels": {}})
                for label, value in sample.labels.items():
                    values = entry["labels"].setdefault(label, [])
                    if label not in OPEN_LABELS and value not in values:
                        values.append(value)
    return metrics


def breaks(released, current, where=()):
    """Yields each way in which `current` would break a user of `released`."""
    place, name = " > ".join(where), where[-1] if where else ""
    if isinstance(released, dict):
        for key, value in released.items():
            if key in current:
                yield from breaks(value, current[key], (*where, key))
            elif key not in ("min", "max", "choices"):  # Without these, more values are taken.
                yield f"{place} > {key} is gone"
        for key in current.keys() - released.keys():
            if isinstance(current[key], dict) and current[key].get("required") is True:
                yield f"{place} > {key} is new and required"
    elif isinstance(released, list):
        yield from (f"{place} > {each} is gone" for each in released if each not in current)
    elif released != current and not is_looser(name, released, current):
        yield f"{place} was {released!r} and is {current!r}"


def is_looser(name, released, current):
    if name in ("min", "max"):
        if None in (released, current):
            return current is None
        return current < released if name == "min" else current > released
    return name == "required" and not current


def record():
    """HTTP has no way to list routes, so the paths to try come from the manual."""
    manual = (ROOT / "docs/http.md").read_text()
    paths = re.findall(rf"`(?:{'|'.join(METHODS)}) (/[^`\s]*)`", manual)
    with tempfile.TemporaryDirectory() as folder:
        model = checkpoints.save(checkpoints.random_llama(), Path(folder, "model"))
        speculate = "--draft", model, "--num-speculative-tokens=3", "--draft-timeout=30"
        arguments = "serve", model, *speculate, "--port=0", "--grpc-port=0"
        with Process(Path(folder, "log"), arguments, {}, None) as serve:
            try:
                with draftwire.Client(serve.address) as client:
                    eventually(lambda: client.info().drafter)
                surface = read_surface(serve.address, serve.url, paths)
            finally:
                serve.terminate()
    RELEASED.write_text(to_text(surface) + "\n")


def to_text(value, depth=0):
    """JSON with one line for each flag, member, route and metric, so that its diffs read well."""
    if not isinstance(value, dict) or depth == 3 or "labels" in value:
        return json.dumps(value, sort_keys=True)
    indent = "\n" + "  " * depth
    lines = (f"{indent}  {json.dumps(k)}: {to_text(value[k], depth + 1)}" for k in sorted(value))
    return "{" + ",".join(lines) + indent + "}"


if __name__ == "__main__":
    record()
