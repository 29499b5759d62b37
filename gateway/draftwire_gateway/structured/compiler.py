"""Compiles grammars off the event loop, each only once while it is in use."""

import asyncio
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.structured import sandbox
from draftwire_gateway.structured.constraint import describe_error

_THREADS = 16
_CACHED_GRAMMARS = 32


class GrammarCompiler:
    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammar")
        # Clients send the same few schemas over and over. A refusal is kept as its message.
        self._cache: OrderedDict[tuple[bytes, str], asyncio.Future[LLMatcher | str]] = OrderedDict()

    async def compile(self, source: str, scope: bytes) -> LLMatcher:
        """The matcher is shared, so work on a copy. A hit is quicker, so each scope has its own."""
        loop = asyncio.get_running_loop()
        job = self._cache.pop((scope, source), None)
        if job is None or (job.done() and job.exception()):
            job = loop.run_in_executor(self._threads, self._compile, source)
        self._cache[scope, source] = job
        if len(self._cache) > _CACHED_GRAMMARS:
            self._cache.popitem(last=False)
        if isinstance(compiled := await asyncio.shield(job), str):
            raise InvalidRequest(compiled)
        return compiled

    async def after(self, grammar: LLMatcher, prefill: str) -> LLMatcher:
        """Returns a matcher that stands at the end of the text that the client wrote."""
        if not prefill:
            return grammar
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._after, grammar, prefill)

    def _after(self, grammar: LLMatcher, prefill: str) -> LLMatcher:
        matcher = grammar.deep_copy()
        tokens = self._vocabulary.tokenize_str(prefill, parse_special=True)
        if (taken := matcher.try_consume_tokens(tokens)) < len(tokens):
            raise InvalidRequest.of(
                "messages",
                "the last assistant message is a prefill that the schema, grammar or tool call "
                f"cannot continue: it stops matching after {taken} of its {len(tokens)} tokens",
            )
        return matcher

    def _compile(self, source: str) -> LLMatcher | str:
        if not sandbox.survives(source):
            return (
                f"the schema or regex takes over {sandbox.CPU_SECONDS} s or "
                f"{sandbox.MEMORY_BYTES >> 20} MiB to compile, "
                "or its references nest too deep"
            )
        matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=sandbox.LIMITS)
        matcher.compute_bitmask()  # Some faults show only here.
        return describe_error(matcher) if matcher.is_error() else matcher
