from draftwire.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DraftServiceInfoRequest(_message.Message):
    __slots__ = ("protocol_version",)
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    def __init__(self, protocol_version: _Optional[int] = ...) -> None: ...

class DraftServiceInfoResponse(_message.Message):
    __slots__ = ("drafter", "tokenizer_fingerprint", "max_model_len", "load", "graphs", "step_seconds", "processors", "aux_spec", "target_shape", "max_depth", "status", "protocol_version", "is_empty", "pass_bytes", "target_numerics_id")
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    AUX_SPEC_FIELD_NUMBER: _ClassVar[int]
    TARGET_SHAPE_FIELD_NUMBER: _ClassVar[int]
    MAX_DEPTH_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_EMPTY_FIELD_NUMBER: _ClassVar[int]
    PASS_BYTES_FIELD_NUMBER: _ClassVar[int]
    TARGET_NUMERICS_ID_FIELD_NUMBER: _ClassVar[int]
    drafter: str
    tokenizer_fingerprint: str
    max_model_len: int
    load: _common_pb2.WorkerLoad
    graphs: _containers.RepeatedCompositeFieldContainer[_common_pb2.GraphShape]
    step_seconds: float
    processors: _containers.RepeatedScalarFieldContainer[str]
    aux_spec: _common_pb2.AuxSpec
    target_shape: _common_pb2.ModelShape
    max_depth: int
    status: _common_pb2.WorkerStatus
    protocol_version: int
    is_empty: bool
    pass_bytes: int
    target_numerics_id: str
    def __init__(self, drafter: _Optional[str] = ..., tokenizer_fingerprint: _Optional[str] = ..., max_model_len: _Optional[int] = ..., load: _Optional[_Union[_common_pb2.WorkerLoad, _Mapping]] = ..., graphs: _Optional[_Iterable[_Union[_common_pb2.GraphShape, _Mapping]]] = ..., step_seconds: _Optional[float] = ..., processors: _Optional[_Iterable[str]] = ..., aux_spec: _Optional[_Union[_common_pb2.AuxSpec, _Mapping]] = ..., target_shape: _Optional[_Union[_common_pb2.ModelShape, _Mapping]] = ..., max_depth: _Optional[int] = ..., status: _Optional[_Union[_common_pb2.WorkerStatus, _Mapping]] = ..., protocol_version: _Optional[int] = ..., is_empty: bool = ..., pass_bytes: _Optional[int] = ..., target_numerics_id: _Optional[str] = ...) -> None: ...

class FollowTargetRequest(_message.Message):
    __slots__ = ("weights_path", "numerics_id")
    WEIGHTS_PATH_FIELD_NUMBER: _ClassVar[int]
    NUMERICS_ID_FIELD_NUMBER: _ClassVar[int]
    weights_path: str
    numerics_id: str
    def __init__(self, weights_path: _Optional[str] = ..., numerics_id: _Optional[str] = ...) -> None: ...

class FollowTargetResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: DraftServiceInfoResponse
    def __init__(self, info: _Optional[_Union[DraftServiceInfoResponse, _Mapping]] = ...) -> None: ...

class ProposeRequest(_message.Message):
    __slots__ = ("batch_id", "items", "released_sequence_ids", "lookups", "tokens_per_second", "min_prob", "prompt_tokens")
    BATCH_ID_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_SEQUENCE_IDS_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    MIN_PROB_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    batch_id: int
    items: _containers.RepeatedCompositeFieldContainer[ProposeItem]
    released_sequence_ids: _containers.RepeatedScalarFieldContainer[int]
    lookups: _containers.RepeatedCompositeFieldContainer[_common_pb2.PrefixLookup]
    tokens_per_second: float
    min_prob: float
    prompt_tokens: int
    def __init__(self, batch_id: _Optional[int] = ..., items: _Optional[_Iterable[_Union[ProposeItem, _Mapping]]] = ..., released_sequence_ids: _Optional[_Iterable[int]] = ..., lookups: _Optional[_Iterable[_Union[_common_pb2.PrefixLookup, _Mapping]]] = ..., tokens_per_second: _Optional[float] = ..., min_prob: _Optional[float] = ..., prompt_tokens: _Optional[int] = ...) -> None: ...

class ProposeItem(_message.Message):
    __slots__ = ("update", "node_budget", "chain", "draw", "vocab_size", "aux_hidden_states")
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    NODE_BUDGET_FIELD_NUMBER: _ClassVar[int]
    CHAIN_FIELD_NUMBER: _ClassVar[int]
    DRAW_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    AUX_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    update: _common_pb2.SequenceUpdate
    node_budget: int
    chain: bool
    draw: bool
    vocab_size: int
    aux_hidden_states: _common_pb2.AuxHiddenStates
    def __init__(self, update: _Optional[_Union[_common_pb2.SequenceUpdate, _Mapping]] = ..., node_budget: _Optional[int] = ..., chain: bool = ..., draw: bool = ..., vocab_size: _Optional[int] = ..., aux_hidden_states: _Optional[_Union[_common_pb2.AuxHiddenStates, _Mapping]] = ...) -> None: ...

class ProposeResponse(_message.Message):
    __slots__ = ("batch_id", "outcomes", "proposals", "timings", "lookups", "load")
    BATCH_ID_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    PROPOSALS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    batch_id: int
    outcomes: _containers.RepeatedCompositeFieldContainer[_common_pb2.ItemOutcome]
    proposals: _containers.RepeatedCompositeFieldContainer[Proposal]
    timings: _common_pb2.StepTimings
    lookups: _containers.RepeatedCompositeFieldContainer[_common_pb2.ItemOutcome]
    load: _common_pb2.WorkerLoad
    def __init__(self, batch_id: _Optional[int] = ..., outcomes: _Optional[_Iterable[_Union[_common_pb2.ItemOutcome, _Mapping]]] = ..., proposals: _Optional[_Iterable[_Union[Proposal, _Mapping]]] = ..., timings: _Optional[_Union[_common_pb2.StepTimings, _Mapping]] = ..., lookups: _Optional[_Iterable[_Union[_common_pb2.ItemOutcome, _Mapping]]] = ..., load: _Optional[_Union[_common_pb2.WorkerLoad, _Mapping]] = ...) -> None: ...

class Proposal(_message.Message):
    __slots__ = ("sequence_id", "length", "tree")
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    TREE_FIELD_NUMBER: _ClassVar[int]
    sequence_id: int
    length: int
    tree: _common_pb2.TokenTree
    def __init__(self, sequence_id: _Optional[int] = ..., length: _Optional[int] = ..., tree: _Optional[_Union[_common_pb2.TokenTree, _Mapping]] = ...) -> None: ...
