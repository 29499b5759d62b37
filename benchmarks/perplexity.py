"""The perplexity of a gateway's model on a text file, by llama-perplexity's method.

    python -m benchmarks.perplexity FILE

The text is cut into chunks of 512 tokens, and the second half of each is scored.
"""

import math
import statistics
from pathlib import Path

import click
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from draftwire import Client
from draftwire_cli import flags

_CHUNK_TOKENS = 512


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@flags.address_flag
@click.option("--chunks", type=click.IntRange(1), default=8, help="At most.")
def main(file: Path, address: str, chunks: int) -> None:
    with Client(address) as client:
        tokenizer = Tokenizer.from_file(hf_hub_download(client.info().model, "tokenizer.json"))
        token_ids = tokenizer.encode(file.read_text(encoding="utf-8-sig")).ids
        logprobs = []
        for chunk in range(min(chunks, len(token_ids) // _CHUNK_TOKENS)):
            prompt = token_ids[chunk * _CHUNK_TOKENS :][:_CHUNK_TOKENS]
            echo = client.generate(prompt, echo=True, logprobs=0, max_tokens=0).wait().echo
            logprobs += [each.token.logprob for each in echo.logprobs[_CHUNK_TOKENS // 2 + 1 :]]
    if not logprobs:
        raise click.ClickException(f"{file} has fewer than {_CHUNK_TOKENS} tokens")
    click.echo(f"{math.exp(-statistics.fmean(logprobs)):.4f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
