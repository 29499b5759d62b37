"""Flags that several commands share. Every flag has a DRAFTWIRE_* twin in the environment."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import click

from draftwire.client.clients import DEFAULT_ADDRESS
from draftwire.lora_modules import MAX_ADAPTERS
from draftwire.sampling import MAX_TEMPERATURE
from draftwire.tree import MAX_DRAFT_NODES
from draftwire.worker.sequence_table import MAX_BATCH_ENTRIES
from draftwire.worker.watchdog import DEFAULT_TIMEOUT_SECONDS
from draftwire_cli.flags.types import (
    AccessOption,
    ContextLength,
    Dtype,
    Module,
    Name,
    Number,
    Size,
    device_name,
    folder_name,
    host_and_port,
    host_name,
    json_object,
    json_strings,
    template_variables,
)
from draftwire_draft.names import AUTO, MTP, NGRAM
from draftwire_engine.options import (
    KERNELS,
    LOAD_FORMATS,
    MAX_LORA_RANK,
    QUANTIZATIONS,
    EngineOptions,
)
from draftwire_gateway.options import ACCEPT_RULES, LOGPROBS_MODES, GatewayOptions

ENV_PREFIX = "DRAFTWIRE_"
NO_DRAFT = "none"
PORT = click.IntRange(0, 65535)
POSITIVE = click.IntRange(1, 2**32 - 1)
SEED = click.IntRange(0, 2**64 - 1)
# These flags of `run` and `bench` become options of each request.
REQUEST_OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "seed")
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")

Command = TypeVar("Command", bound=Callable[..., Any])
Options = TypeVar("Options")


JSON_OBJECT: dict[str, Any] = {"type": json_object, "metavar": "JSON"}
JSON_STRINGS: dict[str, Any] = {"type": json_strings, "metavar": "JSON"}
ADDRESSES: dict[str, Any] = {"type": host_and_port, "metavar": "HOST:PORT", "multiple": True}
DEVICE: dict[str, Any] = {"type": device_name, "metavar": "[auto|cpu|cuda:N]"}
SHARE = Number(0, 1, min_open=True)


def flag(
    name: str, help: str, *, to: str = "", alias: str = "", **settings: Any
) -> Callable[[Command], Command]:
    """`to` names the command's parameter, if that differs from the flag."""
    twin = ENV_PREFIX + name.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", True)
    return click.option(
        *filter(None, (name, alias, to)), help=help, envvar=twin, show_envvar=True, **settings
    )


def together(*flags: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for each in reversed(flags):
            command = each(command)
        return command

    return apply


def options_from(options: type[Options], values: dict[str, Any]) -> Options:
    """Builds a dataclass from the flags that are named after its fields."""
    names = {field.name for field in fields(options)}  # type: ignore[arg-type]
    return options(**{name: value for name, value in values.items() if name in names})


host_flag = flag(
    "--host", "Address to listen on.", type=host_name, metavar="HOST", default="127.0.0.1"
)
http_port_flag = flag("--port", "Port for HTTP; 0 takes any.", type=PORT, default=8000)
grpc_port_flag = flag("--grpc-port", "Port for clients; 0 takes any.", type=PORT, default=50051)
address_flag = flag("--address", "The service's HOST:PORT.", default=DEFAULT_ADDRESS)

drain_flag = flag(
    "--drain-timeout",
    "Seconds that running requests get to finish after SIGTERM.",
    type=Number(0, 86400),
    default=25,
)
watchdog_flag = flag(
    "--watchdog-timeout",
    "Seconds after which a step counts as hung, and ends the worker.",
    type=Number(1, 86400),
    default=DEFAULT_TIMEOUT_SECONDS,
)

config_flag = flag(
    "--config",
    "A YAML file of flags. The command line and the environment override it.",
    metavar="FILE",
    expose_value=False,
    cls=AccessOption,
)
gateway_seed_flag = flag(
    "--seed", "Seeds the draw of seeds for requests that bring none. Default: random.", type=SEED
)
log_requests_flag = flag(
    "--enable-log-requests/--no-enable-log-requests",
    "Log one line for each request, without its text.",
    alias=" /--disable-log-requests",
    default=True,
)
weights_path_flag = flag(
    "--allowed-weights-path",
    "Lets callers pause it, reset its cache, and load adapters and weights from this folder.",
    type=folder_name,
    metavar="FOLDER",
)
share_flag = flag(
    "--share-recycled-tokens",
    "Draft from the logits of other requests with the same key and cache_salt. That is always on.",
    is_flag=True,
    expose_value=False,
)


def log_level_flag(default: str) -> Callable[[Command], Command]:
    levels = click.Choice(LOG_LEVELS, case_sensitive=False)
    return flag("--log-level", "The least severe lines to log.", type=levels, default=default)


def check_revision(flag_name: str, revision: str | None, model: str | None) -> None:
    if revision and model in (None, NO_DRAFT, AUTO, MTP, NGRAM):
        raise click.UsageError(f"{flag_name} needs a model from the hub to apply to")


draft_flags = together(
    flag(
        "--draft",
        f"A draft model or head, mtp, ngram (no model) or {NO_DRAFT}. "
        "auto is MODEL's MTP layer, else a small model that suits it.",
        default=AUTO,
    ),
    flag("--draft-revision", "The draft's branch, tag or commit on the hub. Default: main."),
    flag(
        "--speculative-config",
        "vLLM's way to give --draft, --draft-revision and --num-speculative-tokens.",
        alias="-sc",
        **JSON_OBJECT,
    ),
    share_flag,
    flag("--draft-device", "Where a draft model runs. Default: --device.", **DEVICE),
    flag(
        "--draft-gpu-memory-utilization",
        "The draft model's share of its GPU. Default: what it needs, if the target is on it too.",
        type=SHARE,
    ),
)

engine_flags = together(
    flag("--revision", "The model's branch, tag or commit on the hub. Default: main."),
    flag("--device", "Where the model runs. auto prefers a GPU.", default="auto", **DEVICE),
    flag("--dtype", "The weights' type in memory.", type=Dtype(), default="auto"),
    flag(
        "--quantization",
        "int8 or int4 quantizes the weights at load. A quantized checkpoint needs no flag, but "
        "it may name the checkpoint's method, as in vLLM.",
        alias="-q",
        type=click.Choice(QUANTIZATIONS),
        metavar="[int8|int4|METHOD]",
    ),
    flag("--kernels", "Which kernels to run.", type=click.Choice(KERNELS), default="auto"),
    flag(
        "--max-model-len",
        "Most tokens in a prompt and its answer, such as 32k. Default: all that fit.",
        type=ContextLength(1, 2**32 - 1),
    ),
    flag("--kv-cache-memory-bytes", "Size of a worker's KV cache.", type=Size(1)),
    flag(
        "--enable-prefix-caching/--no-enable-prefix-caching",
        "Keep finished requests' KV for prompts that start the same way.",
        default=True,
    ),
    flag(
        "--gpu-memory-utilization",
        "Share of the GPU's memory for weights, KV and passes.",
        type=SHARE,
        default=EngineOptions.gpu_memory_utilization,
    ),
    flag(
        "--exact/--no-exact",
        "--no-exact serves on kernels whose text may vary with the batch, such as cuBLAS.",
        default=True,
    ),
    flag("--enforce-eager", "Use no CUDA graphs.", is_flag=True),
    flag(
        "--max-cudagraph-capture-size",
        "Tokens in the largest CUDA graph.",
        type=click.IntRange(2, 2048),
        default=EngineOptions.max_cudagraph_capture_size,
    ),
    flag(
        "--load-format",
        "auto falls back from safetensors to pytorch_model.bin. dummy makes random weights.",
        type=click.Choice(LOAD_FORMATS),
        default="auto",
    ),
    flag("--hf-overrides", "Fields that replace those of the model's config.", **JSON_OBJECT),
)

target_flags = together(
    flag(
        "--served-model-name",
        "The model's names for clients. Responses and metrics have the first.",
        to="served_model_names",
        type=Name(),
        multiple=True,
    ),
    flag("--chat-template", "A Jinja file, or its text, in place of the model's template."),
    flag(
        "--generation-config",
        "Where sampling defaults come from: auto (the model), vllm (neutral ones) or a folder.",
        default="auto",
    ),
    flag("--override-generation-config", "Sampling defaults to put over those.", **JSON_OBJECT),
    flag(
        "--trust-remote-code",
        "Taken for vLLM's sake, with a warning. No checkpoint's code is ever run.",
        is_flag=True,
    ),
    flag(
        "--tensor-parallel-size",
        "GPUs, or processes on a CPU, that each hold a share of the model.",
        alias="-tp",
        type=click.IntRange(1, 64),
        default=1,
    ),
    flag(
        "--enable-dp-attention",
        "Give each of those ranks sequences of its own, and split only the experts.",
        is_flag=True,
    ),
    flag(
        "--max-num-batched-tokens",
        "Most tokens in one forward pass of the target.",
        type=Size(1, 2**32 - 1),
    ),
    flag("--enable-lora", "Let requests choose LoRA adapters.", is_flag=True),
    flag(
        "--lora-modules",
        'Adapters to load at start, each NAME=PATH or {"name": NAME, "path": PATH}.',
        type=Module(),
        multiple=True,
    ),
    flag(
        "--max-loras",
        "Most adapters in one pass. A round with more takes several passes.",
        type=click.IntRange(1, MAX_ADAPTERS),
        default=EngineOptions.max_loras,
    ),
    flag(
        "--max-lora-rank",
        "The highest rank that an adapter may have.",
        type=click.IntRange(1, MAX_LORA_RANK),
        default=EngineOptions.max_lora_rank,
    ),
    flag(
        "--simulate-acceptance",
        "Accept drafts unchecked, at this many tokens a round. The text is then not the model's.",
        type=Number(1, MAX_DRAFT_NODES + 1),
    ),
)

gateway_flags = together(
    flag(
        "--num-speculative-tokens",
        "Draft tokens for each request and round. Default: chosen each round, for speed.",
        type=click.IntRange(0, MAX_DRAFT_NODES),
    ),
    flag(
        "--overlap/--no-overlap",
        "Prefill the drafter while the target prefills, if the two share no core or GPU.",
        default=GatewayOptions.overlap,
    ),
    flag(
        "--accept",
        "How draft tokens are accepted. rejection keeps the distribution, but not a seed's text.",
        type=click.Choice(ACCEPT_RULES),
        default=GatewayOptions.accept,
    ),
    flag(
        "--logprobs-mode",
        "processed_logprobs takes an answer's after penalties, temperature and truncation.",
        type=click.Choice(LOGPROBS_MODES),
        default=GatewayOptions.logprobs_mode,
    ),
    flag(
        "--max-num-seqs",
        "Most requests in a round, on each target.",
        type=click.IntRange(1, MAX_BATCH_ENTRIES),
        default=GatewayOptions.max_num_seqs,
    ),
    flag(
        "--max-waiting-requests",
        "Most requests in the queue.",
        type=POSITIVE,
        default=GatewayOptions.max_waiting_requests,
    ),
    flag(
        "--draft-timeout",
        "Seconds to wait for the drafter, beyond what the target would take.",
        type=Number(0, 3600),
        default=GatewayOptions.draft_timeout,
    ),
    flag(
        "--conversation-timeout",
        "Seconds that an idle conversation's KV is held.",
        type=Number(0, 86400),
        default=GatewayOptions.conversation_timeout,
    ),
    flag(
        "--reasoning-parser",
        "The format of the model's reasoning. none leaves reasoning in the answer's text.",
        default=GatewayOptions.reasoning_parser,
    ),
    flag(
        "--default-chat-template-kwargs",
        "Variables for the chat template, which a request's own override.",
        type=template_variables,
        metavar="JSON",
    ),
    flag("--tool-call-parser", "The format of tool calls. Default: the checkpoint's."),
    flag(
        "--enable-auto-tool-choice",
        "Let the model choose whether to call a tool. That is always on; vLLM needs the flag.",
        is_flag=True,
    ),
)

_ALL_BY_DEFAULT: dict[str, Any] = {"default": '["*"]', "cls": AccessOption, **JSON_STRINGS}
cors_flags = together(
    flag(
        "--allowed-origins",
        "Origins whose web pages may call the server. Without any, CORS is off.",
        default="[]",
        **JSON_STRINGS,
    ),
    flag("--allowed-methods", "Methods that those pages may use.", **_ALL_BY_DEFAULT),
    flag("--allowed-headers", "Headers that they may send.", **_ALL_BY_DEFAULT),
    flag("--allow-credentials", "Let them send cookies and other credentials.", is_flag=True),
)

cluster_flags = together(
    config_flag,
    draft_flags,
    engine_flags,
    watchdog_flag,
    target_flags,
    gateway_flags,
    weights_path_flag,
)

offline_flags = together(
    cluster_flags,
    flag("--seed", "Fixes the seeds of requests that bring none.", type=SEED, default=0),
    log_level_flag("warning"),
)
sampling_flags = together(
    flag("--temperature", "0 is greedy. Default: the model's.", type=Number(0, MAX_TEMPERATURE)),
    flag("--top-k", "Keep the k likeliest tokens; 0 keeps all.", type=click.IntRange(0, 2**32 - 1)),
    flag("--top-p", "Keep this share of the probability.", type=SHARE),
    flag("--seed", "Fixes the sample. Default: random.", type=SEED),
)
