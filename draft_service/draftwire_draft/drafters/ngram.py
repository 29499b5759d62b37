"""The drafter without a model. It proposes nothing: the gateway drafts from the text itself."""

from collections.abc import Sequence

from draftwire.tree import NO_TREE, TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire.worker.sequence_table import SequenceKey
from draftwire_draft.interface import MAX_TOKENS, DraftJob
from draftwire_draft.names import NGRAM


class NgramDrafter:
    max_model_len = MAX_TOKENS

    def describe(self) -> draft_pb2.DraftServiceInfoResponse:
        return draft_pb2.DraftServiceInfoResponse(drafter=NGRAM, is_empty=True)

    def restore(
        self, key: SequenceKey, token_ids: list[int], cache_salt: int = 0, prompt_tokens: int = 0
    ) -> int:
        return len(token_ids)

    def reserve(self, job: DraftJob) -> bool:
        return True

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        return [NO_TREE] * len(jobs)

    def release(self, key: SequenceKey) -> None:
        pass

    def load(self) -> common_pb2.WorkerLoad:
        return common_pb2.WorkerLoad()
