"""A response's `usage` and `metrics`, summed over its prompts and choices."""

from collections import Counter
from itertools import zip_longest

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.json_wire import Json


class Usage:
    def __init__(self) -> None:
        self.starts: dict[int, gateway_pb2.Start] = {}  # The key is the prompt's index.
        self.finishes: list[gateway_pb2.Finish] = []
        self.completion_tokens = 0
        self._prompt_tokens = 0
        self._cached_tokens = 0

    def start(self, prompt: int, start: gateway_pb2.Start) -> None:
        self.starts[prompt] = start
        self._prompt_tokens += len(start.prompt_token_ids)

    def finish(self, finish: gateway_pb2.Finish) -> None:
        self.finishes.append(finish)
        if finish.choice == 0:  # A prompt counts once, however many choices it has.
            self._cached_tokens += finish.cached_tokens

    def running_usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self._prompt_tokens + self.completion_tokens,
        }

    def usage(self) -> Json:
        counts = [finish.speculation for finish in self.finishes]
        details = {
            "reasoning_tokens": sum(each.usage.reasoning_tokens for each in self.finishes),
            "accepted_prediction_tokens": sum(each.accepted_prediction_tokens for each in counts),
            "rejected_prediction_tokens": sum(each.rejected_prediction_tokens for each in counts),
        }
        return {
            **self.running_usage(),
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": details,
        }

    def metrics(self) -> Json:
        counts = [finish.speculation for finish in self.finishes]
        fallbacks: Counter[str] = Counter()
        for each in counts:
            fallbacks.update(dict(each.fallback_rounds))
        own = {
            "seed": self.starts[0].seed,
            "numerics_id": self.starts[0].numerics_id,
            "weight_version": self.starts[0].weight_version,
            "exact": self.starts[0].exact,
            "rounds": sum(each.rounds for each in counts),
            "emitted_draft_tokens": sum(each.emitted_draft_tokens for each in counts),
            "fallback_rounds": fallbacks,
            "draft_seconds": sum(each.draft_seconds for each in counts),
            "verify_seconds": sum(each.verify_seconds for each in counts),
        }
        if len(self.starts) > 1:
            own["seeds"] = [start.seed for _, start in sorted(self.starts.items())]
        if simulated := self.starts[0].simulated_acceptance:
            own["simulated_acceptance"] = simulated
        return {"speculative_decoding": _speculative_decoding(counts), "draftwire": own}


def _speculative_decoding(counts: list[gateway_pb2.SpeculationCounts]) -> Json:
    """As in vLLM, a step is a round that had draft tokens, and its bonus token is in the mean."""
    columns = zip_longest(*(each.acceptance_histogram for each in counts), fillvalue=0)
    histogram = [sum(column) for column in columns] or [0]
    steps = sum(histogram)
    accepted = sum(each.accepted_draft_tokens for each in counts)
    proposed = sum(each.proposed_draft_tokens for each in counts)
    return {
        "mean_acceptance_length": 1 + accepted / steps if steps else 1.0,
        "draft_acceptance_rate": accepted / proposed if proposed else 0.0,
        "acceptance_histogram": histogram,
        "num_spec_steps": steps,
        "num_accepted_draft_tokens": accepted,
        "num_draft_tokens": proposed,
        "num_spec_tokens": len(histogram) - 1,
    }
