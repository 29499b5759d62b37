"""The flags of vLLM's that ask for what draftwire does anyway, and so are accepted."""

import json
from collections.abc import Collection
from contextlib import suppress

# These switches are accepted only in the state that draftwire always has.
_ALWAYS_ON = """
    disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs
    disable-log-stats disable-mm-preprocessor-cache disable-uvicorn-access-log
    enable-chunked-prefill enable-expert-parallel ep enable-ep-weight-filter
    enable-prompt-tokens-details enable-reasoning enable-request-id-headers
    enable-tokenizer-info-endpoint language-model-only skip-mm-profiling
"""
_ALWAYS_OFF = """
    async-scheduling calculate-kv-scales cudagraph-metrics disable-hybrid-kv-cache-manager
    disable-sliding-window enable-cumem-allocator enable-dbo enable-elastic-ep enable-eplb
    enable-fault-tolerance enable-flashinfer-autotune enable-force-include-usage enable-log-deltas
    enable-log-outputs enable-mfu-metrics enable-mm-embeds enable-offline-docs
    enable-prompt-embeds enable-return-routed-experts enable-server-load-tracking enable-sleep-mode
    enable-ssl-refresh exclude-tools-when-tool-choice-none kv-cache-metrics kv-sharing-fast-prefill
    log-error-stack numa-bind return-tokens-as-token-ids skip-tokenizer-init tokens-only
    trust-request-chat-template use-fp64-gumbel use-tqdm-on-load
"""
_SWITCHES = dict.fromkeys(_ALWAYS_ON.split(), True) | dict.fromkeys(_ALWAYS_OFF.split(), False)

_VALUES_BY_FLAGS: dict[str, tuple[object, ...]] = {
    "pipeline-parallel-size pp data-parallel-size dp data-parallel-size-local dpl": (1,),
    "decode-context-parallel-size dcp prefill-context-parallel-size pcp": (1,),
    "api-server-count asc nnodes stream-interval": (1,),
    "node-rank swap-space cpu-offload-gb mm-processor-cache-gb ssl-cert-reqs": (0,),
    "kv-cache-dtype mamba-cache-dtype mamba-ssm-cache-dtype": ("auto",),
    "attention-backend moe-backend linear-backend": ("auto",),
    "block-size": (32,),
    "chat-template-content-format": ("auto", "string"),
    "config-format tokenizer-mode": ("auto", "hf"),
    "convert": ("auto", "none"),
    "distributed-executor-backend": ("mp", "uni"),
    "expert-placement-strategy": ("linear",),
    "guided-decoding-backend": ("auto", "guidance"),
    "model-impl": ("auto", "vllm"),
    "performance-mode": ("balanced",),
    "response-role": ("assistant",),
    "runner task": ("auto", "generate"),
    "scheduling-policy": ("fcfs", "priority"),
    "structured-outputs-config": ({"backend": "auto"}, {"backend": "guidance"}),
    "max-logprobs": (20,),
}
_VALUES = {name: values for names, values in _VALUES_BY_FLAGS.items() for name in names.split()}
# There is no access log, and no log line has a prompt, so any value of these is satisfied.
_ANY_VALUE = ("disable-access-log-for-endpoints", "max-log-len")
_MODEL_PATHS = ("tokenizer", "hf-config-path")
WITH_VALUE = frozenset([*_VALUES, *_ANY_VALUE, *_MODEL_PATHS, "limit-mm-per-prompt"])


def is_redundant(flag: str, value: object, models: Collection[object]) -> bool:
    """A switch's value is true unless a file sets it. `models` has what may be the MODEL."""
    name = flag.lstrip("-")
    if name in _MODEL_PATHS:
        return value in models
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    if name == "limit-mm-per-prompt":
        return isinstance(value, dict) and all(str(each) == "0" for each in value.values())
    if (switch := name.removeprefix("no-")) in _SWITCHES:
        return value == (_SWITCHES[switch] == (switch == name))
    return name in _ANY_VALUE or value in _VALUES.get(name, ())
