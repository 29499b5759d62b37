"""The perplexity of a gateway's model on a text file, on the tokens that llama-perplexity scores.

    python -m benchmarks.perplexity FILE --chunks 8
    llama-perplexity -m MODEL.gguf -f FILE --chunks 8

The text is cut into chunks, and the second half of each is scored.
"""

import math
import statistics
from pathlib import Path

import click
from tokenizers import Tokenizer

from draftwire import Client
from draftwire_cli.flags import common as flags
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.checkpoint.text_config import load_tokenizer


def cut(tokenizer: Tokenizer, text: str, size: int) -> list[list[int]]:
    """Drops a partial last chunk. Any BOS that the tokenizer adds replaces each first token."""
    tokenizer.encode_special_tokens = True  # A special token's name is plain text here.
    bos, token_ids = tokenizer.encode("").ids, tokenizer.encode(text.removesuffix("\n")).ids
    starts = range(0, len(token_ids) - size + 1, size)
    return [bos + token_ids[start + len(bos) : start + size] for start in starts]


def score(client: Client, chunk: list[int]) -> list[float]:
    """The log probabilities that the rows of its second half give to their next tokens."""
    echo = client.generate(chunk, echo=True, logprobs=0, max_tokens=0).wait().echo
    return [each.token.logprob for each in echo.logprobs[len(chunk) // 2 + 1 :]]


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@flags.address_flag
@click.option("--chunks", type=click.IntRange(1), default=8, help="At most.")
@click.option("--ctx-size", type=click.IntRange(8), default=512, help="A chunk's tokens.")
@click.option("--tokenizer", "source", help="A checkpoint or a GGUF. By default the served name.")
def main(file: Path, address: str, chunks: int, ctx_size: int, source: str | None) -> None:
    logprobs: list[float] = []
    with Client(address) as client:
        source = source or client.info().model
        if (tokenizer := load_tokenizer(open_checkpoint(source))) is None:
            raise click.ClickException(f"{source} has no tokenizer")
        text = file.read_bytes().decode()  # With its line ends as they are.
        for chunk in cut(tokenizer.backend_tokenizer, text, ctx_size)[:chunks]:
            logprobs += score(client, chunk)
            click.echo(f"{math.exp(-statistics.fmean(logprobs)):.4f} over {len(logprobs)} tokens")
    if not logprobs:
        raise click.ClickException(f"{file} has fewer than {ctx_size} tokens")


if __name__ == "__main__":
    main()
