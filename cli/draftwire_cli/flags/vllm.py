"""What to do about each flag of vLLM's that draftwire does not take."""

from collections.abc import Collection
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import click

from draftwire_cli.flags.redundant import is_redundant

# The keys are shell patterns of flags without their leading dashes. The first match counts.
_ADVICE = {
    "speculative-model spec-model spec-method": "use --draft.",
    "spec-tokens": "use --num-speculative-tokens.",
    "ngram-prompt-lookup-*": "leave it out. --draft ngram weighs matches of all lengths.",
    "rope-scaling rope-theta": "put it in --hf-overrides.",
    "max-num-queued-reqs": "use --max-waiting-requests.",
    "max-num-active-seqs": "use --max-num-seqs.",
    "max-num-scheduled-tokens long-prefill-* max-*-partial-prefills": (
        "use --max-num-batched-tokens, which sets the size of a prefill chunk."
    ),
    "shutdown-timeout": "use --drain-timeout.",
    "device-memory-utilization": "use --gpu-memory-utilization.",
    "num-gpu-blocks-override": "use --kv-cache-memory-bytes.",
    "device-ids": "use --device cuda:N, or set CUDA_VISIBLE_DEVICES.",
    "hf-token": "set HF_TOKEN.",
    "download-dir": "set HF_HUB_CACHE.",
    "otlp-traces-endpoint collect-detailed-traces": "set OTEL_EXPORTER_OTLP_ENDPOINT.",
    "uvicorn-log-level log-config-file logging-config": "use --log-level.",
    "disable-uvicorn-access-log": "leave it out. The request log takes the access log's place.",
    "enable-log-outputs enable-log-deltas": "leave it out. No log line has any text.",
    "enable-chunked-prefill": "leave it out. Prefill is always chunked.",
    "enable-prompt-tokens-details": "leave it out. usage always has the cached tokens.",
    "enable-request-id-headers": "leave it out. A request's x-request-id is always sent back.",
    "enable-force-include-usage": "send stream_options.include_usage with each request.",
    "enable-reasoning": "use --reasoning-parser.",
    "scheduling-policy": "leave it out. A request's priority needs no flag.",
    "async-scheduling*": "leave it out. Outputs are processed while the next pass runs.",
    "max-logprobs": "leave it out. A request gets up to 20 logprobs for each token.",
    "block-size": "leave it out. A page of the KV cache has 32 tokens.",
    "kv-cache-dtype* calculate-kv-scales": "leave it out. The KV cache is not quantized.",
    "swap-space *offload*": "leave it out. Nothing is offloaded; preempted requests prefill again.",
    "max-cpu-loras": "leave it out. Every loaded adapter stays in host memory.",
    "*lora*": "leave it out. Adapters need only --enable-lora, --max-loras and --max-lora-rank.",
    "*mm-* *-mm *media* video-* language-model-only": "leave it out. Only text is served.",
    "task runner convert pooler-config": "leave it out. Embeddings are not served.",
    "data-parallel-* dp dp? api-server-count": (
        "start a `draftwire target` for each replica, and give the gateway every --target-address. "
        "To share experts, use --tensor-parallel-size with --enable-dp-attention."
    ),
    "pipeline-parallel-size pp *context-parallel-size dcp pcp nnodes node-rank master-*": (
        "use --tensor-parallel-size, on one machine."
    ),
    "distributed-* ray-* disable-custom-all-reduce": (
        "leave it out. --tensor-parallel-size starts its own processes."
    ),
    "*expert* ep *eplb* *moe* all2all-*": (
        "leave it out. --tensor-parallel-size always gives each rank whole experts."
    ),
    "compilation-config cc O O? optimization-level cudagraph-capture-sizes max-seq-len-to-*": (
        "use --max-cudagraph-capture-size or --enforce-eager. Nothing is compiled by torch."
    ),
    "guided-decoding-* structured-outputs-config": "leave it out. Grammars always use llguidance.",
    "attention-* model-impl kernel-config": "use --kernels, or leave it out.",
    "tokenizer tokenizer-* hf-config-path config-format skip-tokenizer-init": (
        "leave it out. The tokenizer and the config are read from MODEL, in transformers' format."
    ),
    "chat-template-content-format": "leave it out. A template gets a message's content as text.",
    "*-plugin logits-processors middleware worker-*cls scheduler-cls code-revision": (
        "leave it out. No plugin's or checkpoint's code is run."
    ),
    "ssl-ca-certs ssl-cert-reqs ssl-ciphers enable-ssl-refresh root-path uds": (
        "put a proxy in front for that. The server takes --ssl-certfile and --ssl-keyfile."
    ),
}


def refuse_flags(
    unknown: dict[str, object], known: Collection[str], models: list[Any], ctx: click.Context
) -> None:
    """Refuses all that are not redundant at once, so that a long command line takes one try."""
    if refused := [f for f, value in unknown.items() if not is_redundant(f, value, models)]:
        lines = [f"No such option {flag}: {_advice(flag, known, ctx)}" for flag in refused]
        raise click.UsageError("\n".join(lines), ctx)


def _advice(flag: str, known: Collection[str], ctx: click.Context) -> str:
    commands = getattr(ctx.find_root().command, "commands", {})
    services = [name for name in ("serve", "target", "gateway") if name in commands]
    owners = [name for name in services if any(flag in p.opts for p in commands[name].params)]
    if owners:
        return f"it is a flag of `draftwire {'` and `draftwire '.join(owners)}`."
    name = flag.lstrip("-").removeprefix("no-")
    for patterns, advice in _ADVICE.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return advice
    # argparse, and so vLLM, takes any prefix of a flag.
    meant = [each for each in known if each.startswith(flag)]
    if meant := meant or get_close_matches(flag, known, 1, cutoff=0.9):
        return f"did you mean {' or '.join(meant)}?"
    return "if it is one of vLLM's, leave it out. Nothing here corresponds to it."
