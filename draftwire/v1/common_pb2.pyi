from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ItemStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ITEM_STATUS_UNSPECIFIED: _ClassVar[ItemStatus]
    ITEM_STATUS_OK: _ClassVar[ItemStatus]
    ITEM_STATUS_RESEND: _ClassVar[ItemStatus]
    ITEM_STATUS_NO_ROOM: _ClassVar[ItemStatus]
    ITEM_STATUS_INVALID: _ClassVar[ItemStatus]
    ITEM_STATUS_FAILED: _ClassVar[ItemStatus]
ITEM_STATUS_UNSPECIFIED: ItemStatus
ITEM_STATUS_OK: ItemStatus
ITEM_STATUS_RESEND: ItemStatus
ITEM_STATUS_NO_ROOM: ItemStatus
ITEM_STATUS_INVALID: ItemStatus
ITEM_STATUS_FAILED: ItemStatus

class SamplingOptions(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "seed", "min_p", "adjustment")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    ADJUSTMENT_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    seed: int
    min_p: float
    adjustment: LogitsAdjustment
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., min_p: _Optional[float] = ..., adjustment: _Optional[_Union[LogitsAdjustment, _Mapping]] = ...) -> None: ...

class LogitsAdjustment(_message.Message):
    __slots__ = ("banned_token_ids", "banned_until", "logit_bias", "repetition_penalty", "frequency_penalty", "presence_penalty", "prompt_length", "suppressed_token_ids", "first_suppressed_token_ids", "sequence_biases", "no_repeat_ngram_size", "allowed_token_ids")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    BANNED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BANNED_UNTIL_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    SUPPRESSED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_SUPPRESSED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_BIASES_FIELD_NUMBER: _ClassVar[int]
    NO_REPEAT_NGRAM_SIZE_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    banned_token_ids: _containers.RepeatedScalarFieldContainer[int]
    banned_until: int
    logit_bias: _containers.ScalarMap[int, float]
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    prompt_length: int
    suppressed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    first_suppressed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    sequence_biases: _containers.RepeatedCompositeFieldContainer[SequenceBias]
    no_repeat_ngram_size: int
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, banned_token_ids: _Optional[_Iterable[int]] = ..., banned_until: _Optional[int] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., prompt_length: _Optional[int] = ..., suppressed_token_ids: _Optional[_Iterable[int]] = ..., first_suppressed_token_ids: _Optional[_Iterable[int]] = ..., sequence_biases: _Optional[_Iterable[_Union[SequenceBias, _Mapping]]] = ..., no_repeat_ngram_size: _Optional[int] = ..., allowed_token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class SequenceBias(_message.Message):
    __slots__ = ("token_ids", "bias")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    bias: float
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., bias: _Optional[float] = ...) -> None: ...

class TokenTree(_message.Message):
    __slots__ = ("token_ids", "parents", "probs", "draws")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    PROBS_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    parents: _containers.RepeatedScalarFieldContainer[int]
    probs: _containers.RepeatedScalarFieldContainer[float]
    draws: _containers.RepeatedCompositeFieldContainer[Draw]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., parents: _Optional[_Iterable[int]] = ..., probs: _Optional[_Iterable[float]] = ..., draws: _Optional[_Iterable[_Union[Draw, _Mapping]]] = ...) -> None: ...

class Draw(_message.Message):
    __slots__ = ("node", "token_ids", "logits")
    NODE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    node: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logits: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, node: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., logits: _Optional[_Iterable[float]] = ...) -> None: ...

class PrefixLookup(_message.Message):
    __slots__ = ("sequence_id", "token_ids", "cache_salt", "adapter")
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    sequence_id: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: bytes
    adapter: str
    def __init__(self, sequence_id: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[bytes] = ..., adapter: _Optional[str] = ...) -> None: ...

class SequenceUpdate(_message.Message):
    __slots__ = ("sequence_id", "num_computed_tokens", "token_ids", "sampling", "traceparent", "cache_salt", "adapter")
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    NUM_COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    sequence_id: int
    num_computed_tokens: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling: SamplingOptions
    traceparent: str
    cache_salt: bytes
    adapter: str
    def __init__(self, sequence_id: _Optional[int] = ..., num_computed_tokens: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[SamplingOptions, _Mapping]] = ..., traceparent: _Optional[str] = ..., cache_salt: _Optional[bytes] = ..., adapter: _Optional[str] = ...) -> None: ...

class ItemOutcome(_message.Message):
    __slots__ = ("sequence_id", "status", "num_computed_tokens", "detail")
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    NUM_COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    sequence_id: int
    status: ItemStatus
    num_computed_tokens: int
    detail: str
    def __init__(self, sequence_id: _Optional[int] = ..., status: _Optional[_Union[ItemStatus, str]] = ..., num_computed_tokens: _Optional[int] = ..., detail: _Optional[str] = ...) -> None: ...

class StepTimings(_message.Message):
    __slots__ = ("queue_seconds", "compute_seconds")
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    queue_seconds: float
    compute_seconds: float
    def __init__(self, queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class WorkerLoad(_message.Message):
    __slots__ = ("sequences", "free_kv_tokens", "total_kv_tokens", "cached_kv_tokens", "page_tokens", "total_window_tokens", "free_window_tokens", "sequence_window_tokens", "longest_free_kv_tokens")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    FREE_KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_WINDOW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FREE_WINDOW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_WINDOW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LONGEST_FREE_KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    sequences: int
    free_kv_tokens: int
    total_kv_tokens: int
    cached_kv_tokens: int
    page_tokens: int
    total_window_tokens: int
    free_window_tokens: int
    sequence_window_tokens: int
    longest_free_kv_tokens: int
    def __init__(self, sequences: _Optional[int] = ..., free_kv_tokens: _Optional[int] = ..., total_kv_tokens: _Optional[int] = ..., cached_kv_tokens: _Optional[int] = ..., page_tokens: _Optional[int] = ..., total_window_tokens: _Optional[int] = ..., free_window_tokens: _Optional[int] = ..., sequence_window_tokens: _Optional[int] = ..., longest_free_kv_tokens: _Optional[int] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("worker_id", "streams", "draining", "overdue_seconds", "updating")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    streams: int
    draining: bool
    overdue_seconds: float
    updating: bool
    def __init__(self, worker_id: _Optional[str] = ..., streams: _Optional[int] = ..., draining: bool = ..., overdue_seconds: _Optional[float] = ..., updating: bool = ...) -> None: ...

class GraphShape(_message.Message):
    __slots__ = ("rows", "sequences", "captured")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    CAPTURED_FIELD_NUMBER: _ClassVar[int]
    rows: int
    sequences: int
    captured: bool
    def __init__(self, rows: _Optional[int] = ..., sequences: _Optional[int] = ..., captured: bool = ...) -> None: ...

class TopLogits(_message.Message):
    __slots__ = ("token_ids", "logits")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logits: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., logits: _Optional[_Iterable[float]] = ...) -> None: ...

class ModelShape(_message.Message):
    __slots__ = ("family", "vocab_size", "hidden_size", "layers", "kv_widths")
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    KV_WIDTHS_FIELD_NUMBER: _ClassVar[int]
    family: str
    vocab_size: int
    hidden_size: int
    layers: int
    kv_widths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, family: _Optional[str] = ..., vocab_size: _Optional[int] = ..., hidden_size: _Optional[int] = ..., layers: _Optional[int] = ..., kv_widths: _Optional[_Iterable[int]] = ...) -> None: ...

class AuxSpec(_message.Message):
    __slots__ = ("state_layers", "kv_layers")
    STATE_LAYERS_FIELD_NUMBER: _ClassVar[int]
    KV_LAYERS_FIELD_NUMBER: _ClassVar[int]
    state_layers: _containers.RepeatedScalarFieldContainer[int]
    kv_layers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, state_layers: _Optional[_Iterable[int]] = ..., kv_layers: _Optional[_Iterable[int]] = ...) -> None: ...

class AuxHiddenStates(_message.Message):
    __slots__ = ("start", "rows")
    START_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    start: int
    rows: bytes
    def __init__(self, start: _Optional[int] = ..., rows: _Optional[bytes] = ...) -> None: ...
