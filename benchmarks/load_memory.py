"""The most memory that loading a model on a CPU holds, beside the size of its packed weights.

    python -m benchmarks.load_memory MODEL [--quantization int4]

Memory is the resident set, less what the process held before it opened the model. The KV cache is
one page, so it hides nothing.
"""

import resource
import sys

import click
import psutil

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS
from draftwire_engine.options import LOAD_FORMATS, ONLINE_QUANTIZATIONS, EngineOptions


def peak_resident_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


@click.command(help=__doc__)
@click.argument("model")
@click.option("--quantization", type=click.Choice(ONLINE_QUANTIZATIONS))
@click.option("--load-format", type=click.Choice(LOAD_FORMATS), default="auto")
def main(model: str, quantization: str | None, load_format: str) -> None:
    options = EngineOptions(
        device="cpu", quantization=quantization, load_format=load_format, max_model_len=PAGE_TOKENS
    )
    before = psutil.Process().memory_info()
    try:
        engine = Engine(open_checkpoint(model, options), options)
    except StartupError as error:
        raise click.ClickException(str(error)) from error
    weights, after = engine.weight_sizes.nbytes, psutil.Process().memory_info()
    # Linux may evict the libraries' pages meanwhile, which would flatter the result.
    evicted = max(getattr(before, "shared", 0) - getattr(after, "shared", 0), 0)
    runtime = before.rss - evicted
    loaded = after.rss - runtime
    click.echo(f"runtime {runtime / 1e6:.0f} MB, packed weights {weights / 1e6:.0f} MB")
    for name, held in (("peak", peak_resident_bytes() - runtime), ("once loaded", loaded)):
        click.echo(f"{name} {held / 1e6:.0f} MB, {held / weights:.2f}x")


if __name__ == "__main__":
    main()
