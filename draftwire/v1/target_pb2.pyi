from draftwire.v1 import common_pb2 as _common_pb2
from draftwire.v1 import gateway_pb2 as _gateway_pb2
from google.protobuf import empty_pb2 as _empty_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TargetServiceInfoRequest(_message.Message):
    __slots__ = ("protocol_version", "adapters_in_use")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    adapters_in_use: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, protocol_version: _Optional[int] = ..., adapters_in_use: _Optional[_Iterable[str]] = ...) -> None: ...

class TargetServiceInfoResponse(_message.Message):
    __slots__ = ("model", "numerics_id", "exact", "tokenizer_fingerprint", "vocab_size", "max_model_len", "max_pass_rows", "cheap_rows", "step_seconds", "kernels", "load", "graphs", "simulated_acceptance", "protocol_version", "processors", "shape", "status", "model_aliases", "max_output_tokens", "caches_prefixes", "pass_bytes", "state", "held_adapters", "missing_adapters", "max_loras", "max_lora_rank", "tensor_parallel_size", "lora_numerics_id", "aborts_requests")
    class MissingAdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NUMERICS_ID_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_PASS_ROWS_FIELD_NUMBER: _ClassVar[int]
    CHEAP_ROWS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    SIMULATED_ACCEPTANCE_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MODEL_ALIASES_FIELD_NUMBER: _ClassVar[int]
    MAX_OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHES_PREFIXES_FIELD_NUMBER: _ClassVar[int]
    PASS_BYTES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    HELD_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    MISSING_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    MAX_LORAS_FIELD_NUMBER: _ClassVar[int]
    MAX_LORA_RANK_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    LORA_NUMERICS_ID_FIELD_NUMBER: _ClassVar[int]
    ABORTS_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    numerics_id: str
    exact: bool
    tokenizer_fingerprint: str
    vocab_size: int
    max_model_len: int
    max_pass_rows: int
    cheap_rows: int
    step_seconds: float
    kernels: str
    load: _common_pb2.WorkerLoad
    graphs: Graphs
    simulated_acceptance: float
    protocol_version: int
    processors: _containers.RepeatedScalarFieldContainer[str]
    shape: _common_pb2.ModelShape
    status: _common_pb2.WorkerStatus
    model_aliases: _containers.RepeatedScalarFieldContainer[str]
    max_output_tokens: int
    caches_prefixes: bool
    pass_bytes: int
    state: ModelState
    held_adapters: _containers.RepeatedScalarFieldContainer[str]
    missing_adapters: _containers.ScalarMap[str, str]
    max_loras: int
    max_lora_rank: int
    tensor_parallel_size: int
    lora_numerics_id: str
    aborts_requests: bool
    def __init__(self, model: _Optional[str] = ..., numerics_id: _Optional[str] = ..., exact: bool = ..., tokenizer_fingerprint: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_model_len: _Optional[int] = ..., max_pass_rows: _Optional[int] = ..., cheap_rows: _Optional[int] = ..., step_seconds: _Optional[float] = ..., kernels: _Optional[str] = ..., load: _Optional[_Union[_common_pb2.WorkerLoad, _Mapping]] = ..., graphs: _Optional[_Union[Graphs, _Mapping]] = ..., simulated_acceptance: _Optional[float] = ..., protocol_version: _Optional[int] = ..., processors: _Optional[_Iterable[str]] = ..., shape: _Optional[_Union[_common_pb2.ModelShape, _Mapping]] = ..., status: _Optional[_Union[_common_pb2.WorkerStatus, _Mapping]] = ..., model_aliases: _Optional[_Iterable[str]] = ..., max_output_tokens: _Optional[int] = ..., caches_prefixes: bool = ..., pass_bytes: _Optional[int] = ..., state: _Optional[_Union[ModelState, _Mapping]] = ..., held_adapters: _Optional[_Iterable[str]] = ..., missing_adapters: _Optional[_Mapping[str, str]] = ..., max_loras: _Optional[int] = ..., max_lora_rank: _Optional[int] = ..., tensor_parallel_size: _Optional[int] = ..., lora_numerics_id: _Optional[str] = ..., aborts_requests: bool = ...) -> None: ...

class ModelState(_message.Message):
    __slots__ = ("revision", "first_numerics_id", "weights_path", "numerics_id", "weight_version", "adapters", "pause", "cache_epoch", "aborts_requests")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FIRST_NUMERICS_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_PATH_FIELD_NUMBER: _ClassVar[int]
    NUMERICS_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    CACHE_EPOCH_FIELD_NUMBER: _ClassVar[int]
    ABORTS_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    revision: int
    first_numerics_id: str
    weights_path: str
    numerics_id: str
    weight_version: str
    adapters: _containers.RepeatedCompositeFieldContainer[NamedAdapter]
    pause: _gateway_pb2.PauseMode
    cache_epoch: int
    aborts_requests: bool
    def __init__(self, revision: _Optional[int] = ..., first_numerics_id: _Optional[str] = ..., weights_path: _Optional[str] = ..., numerics_id: _Optional[str] = ..., weight_version: _Optional[str] = ..., adapters: _Optional[_Iterable[_Union[NamedAdapter, _Mapping]]] = ..., pause: _Optional[_Union[_gateway_pb2.PauseMode, str]] = ..., cache_epoch: _Optional[int] = ..., aborts_requests: bool = ...) -> None: ...

class NamedAdapter(_message.Message):
    __slots__ = ("name", "path", "digest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    digest: str
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class SetStateRequest(_message.Message):
    __slots__ = ("state", "known_revision")
    STATE_FIELD_NUMBER: _ClassVar[int]
    KNOWN_REVISION_FIELD_NUMBER: _ClassVar[int]
    state: ModelState
    known_revision: int
    def __init__(self, state: _Optional[_Union[ModelState, _Mapping]] = ..., known_revision: _Optional[int] = ...) -> None: ...

class SetStateResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: TargetServiceInfoResponse
    def __init__(self, info: _Optional[_Union[TargetServiceInfoResponse, _Mapping]] = ...) -> None: ...

class Graphs(_message.Message):
    __slots__ = ("verify", "plain")
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    PLAIN_FIELD_NUMBER: _ClassVar[int]
    verify: _containers.RepeatedCompositeFieldContainer[_common_pb2.GraphShape]
    plain: _containers.RepeatedCompositeFieldContainer[_common_pb2.GraphShape]
    def __init__(self, verify: _Optional[_Iterable[_Union[_common_pb2.GraphShape, _Mapping]]] = ..., plain: _Optional[_Iterable[_Union[_common_pb2.GraphShape, _Mapping]]] = ...) -> None: ...

class GetTextConfigRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetTextConfigResponse(_message.Message):
    __slots__ = ("piece",)
    PIECE_FIELD_NUMBER: _ClassVar[int]
    piece: bytes
    def __init__(self, piece: _Optional[bytes] = ...) -> None: ...

class TextConfig(_message.Message):
    __slots__ = ("tokenizer_json", "chat_template", "special_tokens", "eos_token_ids", "default_sampling", "max_new_tokens", "tool_use_template", "stop_strings", "min_new_tokens", "min_length", "generation_config")
    class SpecialTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_SAMPLING_FIELD_NUMBER: _ClassVar[int]
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOOL_USE_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    GENERATION_CONFIG_FIELD_NUMBER: _ClassVar[int]
    tokenizer_json: str
    chat_template: str
    special_tokens: _containers.ScalarMap[str, str]
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    default_sampling: _common_pb2.SamplingOptions
    max_new_tokens: int
    tool_use_template: str
    stop_strings: _containers.RepeatedScalarFieldContainer[str]
    min_new_tokens: int
    min_length: int
    generation_config: str
    def __init__(self, tokenizer_json: _Optional[str] = ..., chat_template: _Optional[str] = ..., special_tokens: _Optional[_Mapping[str, str]] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., default_sampling: _Optional[_Union[_common_pb2.SamplingOptions, _Mapping]] = ..., max_new_tokens: _Optional[int] = ..., tool_use_template: _Optional[str] = ..., stop_strings: _Optional[_Iterable[str]] = ..., min_new_tokens: _Optional[int] = ..., min_length: _Optional[int] = ..., generation_config: _Optional[str] = ...) -> None: ...

class VerifyRequest(_message.Message):
    __slots__ = ("batch_id", "items", "released_sequence_ids", "lookups", "prefill_rows", "aux_spec", "isolated", "max_steps", "recompute", "interrupt", "sync", "capture_graphs")
    BATCH_ID_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_SEQUENCE_IDS_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ROWS_FIELD_NUMBER: _ClassVar[int]
    AUX_SPEC_FIELD_NUMBER: _ClassVar[int]
    ISOLATED_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    INTERRUPT_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_GRAPHS_FIELD_NUMBER: _ClassVar[int]
    batch_id: int
    items: _containers.RepeatedCompositeFieldContainer[VerifyItem]
    released_sequence_ids: _containers.RepeatedScalarFieldContainer[int]
    lookups: _containers.RepeatedCompositeFieldContainer[_common_pb2.PrefixLookup]
    prefill_rows: int
    aux_spec: _common_pb2.AuxSpec
    isolated: _empty_pb2.Empty
    max_steps: int
    recompute: Recompute
    interrupt: _empty_pb2.Empty
    sync: _empty_pb2.Empty
    capture_graphs: _empty_pb2.Empty
    def __init__(self, batch_id: _Optional[int] = ..., items: _Optional[_Iterable[_Union[VerifyItem, _Mapping]]] = ..., released_sequence_ids: _Optional[_Iterable[int]] = ..., lookups: _Optional[_Iterable[_Union[_common_pb2.PrefixLookup, _Mapping]]] = ..., prefill_rows: _Optional[int] = ..., aux_spec: _Optional[_Union[_common_pb2.AuxSpec, _Mapping]] = ..., isolated: _Optional[_Union[_empty_pb2.Empty, _Mapping]] = ..., max_steps: _Optional[int] = ..., recompute: _Optional[_Union[Recompute, _Mapping]] = ..., interrupt: _Optional[_Union[_empty_pb2.Empty, _Mapping]] = ..., sync: _Optional[_Union[_empty_pb2.Empty, _Mapping]] = ..., capture_graphs: _Optional[_Union[_empty_pb2.Empty, _Mapping]] = ...) -> None: ...

class Recompute(_message.Message):
    __slots__ = ("ranges",)
    RANGES_FIELD_NUMBER: _ClassVar[int]
    ranges: _containers.RepeatedCompositeFieldContainer[TokenRange]
    def __init__(self, ranges: _Optional[_Iterable[_Union[TokenRange, _Mapping]]] = ...) -> None: ...

class TokenRange(_message.Message):
    __slots__ = ("sequence_id", "start", "end")
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    sequence_id: int
    start: int
    end: int
    def __init__(self, sequence_id: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class VerifyItem(_message.Message):
    __slots__ = ("update", "tree", "top_logits", "masks", "logprobs", "scored_token_ids", "return_aux_hidden_states", "stop_token_ids", "processed_logprobs")
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    TREE_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGITS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SCORED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    RETURN_AUX_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROCESSED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    update: _common_pb2.SequenceUpdate
    tree: _common_pb2.TokenTree
    top_logits: int
    masks: _containers.RepeatedScalarFieldContainer[bytes]
    logprobs: int
    scored_token_ids: _containers.RepeatedScalarFieldContainer[int]
    return_aux_hidden_states: bool
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    processed_logprobs: bool
    def __init__(self, update: _Optional[_Union[_common_pb2.SequenceUpdate, _Mapping]] = ..., tree: _Optional[_Union[_common_pb2.TokenTree, _Mapping]] = ..., top_logits: _Optional[int] = ..., masks: _Optional[_Iterable[bytes]] = ..., logprobs: _Optional[int] = ..., scored_token_ids: _Optional[_Iterable[int]] = ..., return_aux_hidden_states: bool = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., processed_logprobs: bool = ...) -> None: ...

class VerifyResponse(_message.Message):
    __slots__ = ("batch_id", "results", "timings", "rows", "load", "graphs", "lookups", "recomputed", "begun", "more", "later")
    BATCH_ID_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    LATER_FIELD_NUMBER: _ClassVar[int]
    batch_id: int
    results: _containers.RepeatedCompositeFieldContainer[VerifyResult]
    timings: _common_pb2.StepTimings
    rows: int
    load: _common_pb2.WorkerLoad
    graphs: Graphs
    lookups: _containers.RepeatedCompositeFieldContainer[_common_pb2.ItemOutcome]
    recomputed: _containers.RepeatedCompositeFieldContainer[_common_pb2.AuxHiddenStates]
    begun: bool
    more: bool
    later: _containers.RepeatedCompositeFieldContainer[VerifyResponse]
    def __init__(self, batch_id: _Optional[int] = ..., results: _Optional[_Iterable[_Union[VerifyResult, _Mapping]]] = ..., timings: _Optional[_Union[_common_pb2.StepTimings, _Mapping]] = ..., rows: _Optional[int] = ..., load: _Optional[_Union[_common_pb2.WorkerLoad, _Mapping]] = ..., graphs: _Optional[_Union[Graphs, _Mapping]] = ..., lookups: _Optional[_Iterable[_Union[_common_pb2.ItemOutcome, _Mapping]]] = ..., recomputed: _Optional[_Iterable[_Union[_common_pb2.AuxHiddenStates, _Mapping]]] = ..., begun: bool = ..., more: bool = ..., later: _Optional[_Iterable[_Union[VerifyResponse, _Mapping]]] = ...) -> None: ...

class VerifyResult(_message.Message):
    __slots__ = ("outcome", "token_ids", "path", "verified_nodes", "top_logits", "can_run_cuda_graph", "logprobs", "aux_hidden_states", "aux_transfer", "kv_rank")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    VERIFIED_NODES_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGITS_FIELD_NUMBER: _ClassVar[int]
    CAN_RUN_CUDA_GRAPH_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    AUX_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    AUX_TRANSFER_FIELD_NUMBER: _ClassVar[int]
    KV_RANK_FIELD_NUMBER: _ClassVar[int]
    outcome: _common_pb2.ItemOutcome
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    path: _containers.RepeatedScalarFieldContainer[int]
    verified_nodes: int
    top_logits: _containers.RepeatedCompositeFieldContainer[_common_pb2.TopLogits]
    can_run_cuda_graph: bool
    logprobs: _containers.RepeatedCompositeFieldContainer[RawLogprobs]
    aux_hidden_states: _common_pb2.AuxHiddenStates
    aux_transfer: AuxTransfer
    kv_rank: int
    def __init__(self, outcome: _Optional[_Union[_common_pb2.ItemOutcome, _Mapping]] = ..., token_ids: _Optional[_Iterable[int]] = ..., path: _Optional[_Iterable[int]] = ..., verified_nodes: _Optional[int] = ..., top_logits: _Optional[_Iterable[_Union[_common_pb2.TopLogits, _Mapping]]] = ..., can_run_cuda_graph: bool = ..., logprobs: _Optional[_Iterable[_Union[RawLogprobs, _Mapping]]] = ..., aux_hidden_states: _Optional[_Union[_common_pb2.AuxHiddenStates, _Mapping]] = ..., aux_transfer: _Optional[_Union[AuxTransfer, _Mapping]] = ..., kv_rank: _Optional[int] = ...) -> None: ...

class AuxTransfer(_message.Message):
    __slots__ = ("ticket", "start", "end")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    start: int
    end: int
    def __init__(self, ticket: _Optional[bytes] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class ReadAuxTransferRequest(_message.Message):
    __slots__ = ("ticket",)
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    def __init__(self, ticket: _Optional[bytes] = ...) -> None: ...

class ReadAuxTransferResponse(_message.Message):
    __slots__ = ("start", "rows")
    START_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    start: int
    rows: bytes
    def __init__(self, start: _Optional[int] = ..., rows: _Optional[bytes] = ...) -> None: ...

class RawLogprobs(_message.Message):
    __slots__ = ("logprob", "top_token_ids", "top_logprobs", "rank")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    rank: int
    def __init__(self, logprob: _Optional[float] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., rank: _Optional[int] = ...) -> None: ...
