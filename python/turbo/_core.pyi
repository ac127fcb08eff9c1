"""The C++ runtime. Private to turbo: the headers under src/turbo/ document each field."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, type_check_only

import numpy as np
from numpy.typing import NDArray

# Errors are raised as the classes of turbo.errors.

MAX_DRAFTS: int
MAX_LOGPROBS: int
MAX_TOKEN_BIASES: int

@type_check_only
class _Metaclass(type): ...

@type_check_only
class _Bound(metaclass=_Metaclass):
    """A class that pybind11 made."""

@type_check_only
class _Result(_Bound):
    """One whose instances only the runtime makes."""

    def __init__(self, *args: NoReturn, **kwargs: NoReturn) -> None: ...

# models/spec.h

class MatrixFormat(_Bound):
    def __init__(self, dtype: str, bits: int = 0, group: int = 0, zeros: bool = False, fp8: bool = False) -> None: ...

class ProjectionSpec(_Bound):
    def __init__(self, format: MatrixFormat, bias: bool = False, column_order: str = "") -> None: ...

class AttentionSpec(_Bound):
    def __init__(
        self,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        qk_norm: bool,
        window: int,
        q: ProjectionSpec,
        k: ProjectionSpec,
        v: ProjectionSpec,
        o: ProjectionSpec,
        gate: ProjectionSpec | None = None,
    ) -> None: ...

class DeltaNetSpec(_Bound):
    def __init__(
        self,
        *,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        q: ProjectionSpec,
        k: ProjectionSpec,
        v: ProjectionSpec,
        gate: ProjectionSpec,
        beta: ProjectionSpec,
        decay: ProjectionSpec,
        o: ProjectionSpec,
    ) -> None: ...

class FeedForwardSpec(_Bound):
    def __init__(self, *, width: int, gate: ProjectionSpec, up: ProjectionSpec, down: ProjectionSpec) -> None: ...
    @staticmethod
    def of_experts(
        shared: FeedForwardSpec | None,
        *,
        count: int,
        chosen: int,
        width: int,
        normalize: bool,
        router: ProjectionSpec,
        gate_up: MatrixFormat,
        down: MatrixFormat,
        shared_gate: ProjectionSpec,
    ) -> FeedForwardSpec: ...

class LayerSpec(_Bound):
    def __init__(self, mixer: AttentionSpec | DeltaNetSpec, feed_forward: FeedForwardSpec) -> None: ...

class MtpSpec(_Bound):
    def __init__(self, input: ProjectionSpec, layer: LayerSpec, head: ProjectionSpec | None) -> None: ...

class VisionLayerSpec(_Bound):
    def __init__(
        self,
        *,
        q: ProjectionSpec,
        k: ProjectionSpec,
        v: ProjectionSpec,
        o: ProjectionSpec,
        up: ProjectionSpec,
        down: ProjectionSpec,
    ) -> None: ...

class ProjectorSpec(_Bound):
    def __init__(
        self,
        *,
        norm_merged: bool,
        norm_epsilon: float,
        width: int,
        up: ProjectionSpec | None = None,
        down: ProjectionSpec,
    ) -> None: ...

class VisionSpec(_Bound):
    def __init__(
        self,
        *,
        patch: int,
        tile: int,
        merge: int,
        by_columns: bool,
        mean: Sequence[float],
        deviation: Sequence[float],
        patch_embedding: MatrixFormat,
        position_side: int,
        class_token: bool,
        hidden: int,
        heads: int,
        width: int,
        rms_norm: bool,
        norm_epsilon: float,
        qk_norm: bool,
        layer_scale: bool,
        tanh_gelu: bool,
        rope_frequencies: Sequence[float],
        layers: Sequence[VisionLayerSpec],
        projector: ProjectorSpec,
    ) -> None: ...

class ModelSpec(_Bound):
    def __init__(
        self,
        *,
        vocabulary: int,
        token_limit: int,
        hidden: int,
        context: int,
        norm_epsilon: float,
        rope_frequencies: Sequence[float],
        rope_scale: float,
        embedding: MatrixFormat,
        tied: bool,
        head: ProjectionSpec,
        layers: Sequence[LayerSpec],
        vision: VisionSpec | None = None,
        mtp: MtpSpec | None = None,
        rope_sections: tuple[int, int] = (0, 0),
    ) -> None: ...

# weights/

def all_finite(values: NDArray[Any]) -> bool: ...
def transpose(source: NDArray[Any], target: NDArray[Any]) -> None: ...
def unpack_awq(source: NDArray[np.int32], target: NDArray[np.int32]) -> None: ...
def gather_nibbles(source: NDArray[np.int32], order: NDArray[np.int32], target: NDArray[np.int32]) -> None: ...
def quantize(
    dense: NDArray[Any],
    format: MatrixFormat,
    weight: NDArray[np.uint8],
    scales: NDArray[Any],
    zeros: NDArray[np.uint8] | None = None,
    emphasis: NDArray[np.float32] | None = None,
) -> None: ...

# backends/factory.h

class BackendKind(enum.Enum):
    __pybind11_native_enum__: object
    reference = 0
    cpu = 1
    cuda = 2

class Card(_Result):
    @property
    def ordinal(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def bus_id(self) -> str: ...
    @property
    def architecture(self) -> int: ...
    @property
    def total_bytes(self) -> int: ...
    @property
    def drives_display(self) -> bool: ...

class CardSearch(_Result):
    @property
    def cards(self) -> list[Card]: ...
    @property
    def problem(self) -> str: ...
    @property
    def unusable(self) -> bool: ...

def find_cards() -> CardSearch: ...
def prepare_to_connect(ordinals: Sequence[int]) -> None: ...
def default_threads() -> int: ...

class Backend(_Bound):
    """An open device for each rank, stage by stage, connected within its stage. An Engine takes them over."""

    def __init__(
        self,
        kind: BackendKind,
        *,
        threads: int = 1,
        ordinals: Sequence[int] = (0,),
        stages: int = 1,
        library_folder: str = "",
        tuning_folder: str = "",
        nccl_paths: Sequence[str] = (),
    ) -> None: ...
    @property
    def names(self) -> list[str]: ...
    @property
    def transport(self) -> str: ...
    def free_bytes(self) -> list[int]: ...
    def read_bandwidth(self) -> float:
        """Measures the bytes a second at which the first device streams its memory."""

# check/cases.h

class Verdict(_Result):
    @property
    def share(self) -> float: ...
    @property
    def failure(self) -> str: ...
    @property
    def fatal(self) -> bool: ...

class Suite(_Bound):
    """The op suite on the first device of a back end, which it takes over."""

    def __init__(self, backend: Backend) -> None: ...
    def cases(self) -> list[tuple[str, str]]:
        """The op and the name of each."""
    def run(self, index: int) -> Verdict: ...

def round_head(head: Sequence[float], bits: int) -> list[float]:
    """What a cache of 8 or 4 bits gives back for one key or value, still rotated."""

# engine/plan/plan.h

class DraftSource(enum.Enum):
    __pybind11_native_enum__: object
    none = 0
    ngram = 1
    mtp = 2

class Settings(_Bound):
    session_len: int | None
    max_batch_size: int | None
    max_prefill_token_num: int | None
    cache_max_entry_count: float | None
    cache_tokens: int | None
    rank_memory: list[int]  # gpu_memory: no size, one for all the ranks, or one for each
    max_image_tokens: int | None  # for an encoder that takes a picture whole
    model_image_tokens: int  # the same, as the model's own processor has it
    optional_encoder: bool  # it may be left out, if the model does not fit beside it
    speculative: DraftSource
    speculative_num_draft_tokens: int | None
    kv_bits: int  # 16, 8 or 4
    tp: int
    pp: int
    threads: int
    prefix_caching: bool
    graphs: bool
    overlap: bool
    step_timeout: float  # seconds

class CardRoom(_Bound):
    def __init__(self, free_bytes: int, drives_display: bool, nccl_bytes: int) -> None: ...

class DeviceDescription(_Bound):
    def __init__(
        self,
        kind: BackendKind,
        name: str,
        free_bytes: int = 0,
        host_bytes: int = 0,
        cards: Sequence[CardRoom] = (),
        cards_chosen: bool = False,
    ) -> None: ...
    @property
    def kind(self) -> BackendKind: ...

class MemoryUse(_Result):
    @property
    def device_bytes(self) -> int: ...
    @property
    def weights_bytes(self) -> int: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def cache_bytes(self) -> int: ...
    @property
    def encoder_weights_bytes(self) -> int: ...  # a part of weights_bytes
    @property
    def encoder_workspace_bytes(self) -> int: ...  # a part of workspace_bytes
    @property
    def mtp_weights_bytes(self) -> int: ...  # a part of weights_bytes
    @property
    def margin_bytes(self) -> int: ...
    @property
    def driver_bytes(self) -> int: ...
    @property
    def staging_bytes(self) -> int: ...
    @property
    def host_embedding_bytes(self) -> int: ...
    @property
    def kv_bytes_per_token(self) -> int: ...
    @property
    def state_bytes_per_sequence(self) -> int: ...

class StagePlan(MemoryUse):
    @property
    def first_layer(self) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def tightest_rank(self) -> int: ...

class Plan(MemoryUse):
    """Its own bytes are those of the tightest stage."""

    @property
    def fits(self) -> bool: ...
    @property
    def refusal(self) -> str: ...
    @property
    def suggestions(self) -> list[str]: ...
    @property
    def notes(self) -> list[str]: ...
    @property
    def stages(self) -> list[StagePlan]: ...
    @property
    def most_drafts(self) -> int: ...  # for a sequence, in a step
    @property
    def loading_bytes(self) -> int: ...
    @property
    def kv_bits(self) -> int: ...
    @property
    def tp(self) -> int: ...
    @property
    def cache_tokens(self) -> int: ...  # beside one state
    @property
    def state_blocks(self) -> int: ...
    @property
    def prefix_caching(self) -> bool: ...
    @property
    def session_len(self) -> int: ...
    @property
    def max_batch_size(self) -> int: ...
    @property
    def prefill_chunk(self) -> int: ...
    @property
    def pages(self) -> int: ...
    @property
    def max_tile_tokens(self) -> int: ...  # the most of one Tile; 0 if it takes no images
    def requests_at_once(self, tokens: int) -> int: ...

def make_plan(
    spec: ModelSpec, settings: Settings, device: DeviceDescription, smaller: Sequence[tuple[str, ModelSpec]] = ()
) -> Plan:
    """`smaller` holds flags that a refusal may suggest, each with the model that it makes."""

def widest_layouts(spec: ModelSpec, settings: Settings, device: DeviceDescription) -> list[tuple[str, Plan]]:
    """The flags and the plan of each other layout that fits, on the most cards that any fits on. The best is first."""

# engine/engine.h

class Tile(_Bound):
    """One input of the vision encoder: a square of a picture, or a whole one."""

    def __init__(self, pixels: NDArray[np.uint8], position: int, digest: bytes, image: int = 0) -> None:
        """Copies `pixels`, [height, width, 3], without the GIL. `digest` is their SHA-256.

        Its placeholders begin at `position` of the prompt. `image` is the index of its picture, for messages.
        """

class Request(_Bound):
    prompt: list[int]
    max_new_tokens: int  # clamped to what the session has left
    min_new_tokens: int  # until then, stop_ids are banned
    stop_ids: list[int]  # a stop id ends the request, and is delivered as its last token
    temperature: float  # 0 for greedy
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int  # 64 bits, unsigned
    logit_bias: dict[int, float]  # -inf bans a token
    logprobs: int | None  # how many of the best to report beside the chosen one
    logits: bool  # generate nothing, and deliver the prompt's logits
    snapshot_points: list[int]  # for a hybrid: lengths of prefixes that later prompts may share; none for its end
    tiles: list[Tile]  # in the order of the prompt

class Update(_Result):
    @property
    def request(self) -> int: ...
    @property
    def tokens(self) -> list[int]: ...  # new since the request's last update
    @property
    def logprobs(self) -> list[dict[int, float]]: ...  # for each of them, if asked for
    @property
    def drafts(self) -> list[int]: ...  # for a guide: what may follow them
    @property
    def cached_tokens(self) -> int: ...
    @property
    def queued_seconds(self) -> float: ...  # from submit to its first admission; 0 until then
    @property
    def finish_reason(self) -> str | None: ...  # "stop", "length", "abort" or "error", on a request's last update
    @property
    def error(self) -> str: ...
    @property
    def fault(self) -> bool: ...  # the error is the engine's, and not this request's own
    @property
    def logits(self) -> NDArray[np.float32] | None: ...

class Outbox(_Bound):
    """Where the forward loop leaves updates, without the GIL. Many requests may share one."""

    def fileno(self) -> int:
        """Readable while updates wait: for select.poll and asyncio."""
    def take(self) -> list[Update]:
        """Never blocks. A request's waiting updates come merged into one."""

class Stats(_Result):
    @property
    def running(self) -> int: ...
    @property
    def waiting(self) -> int: ...
    @property
    def pages_total(self) -> int: ...
    @property
    def pages_in_use(self) -> int: ...
    @property
    def pages_cached(self) -> int: ...
    @property
    def preemptions(self) -> int: ...
    @property
    def encoded_tiles(self) -> int: ...
    @property
    def drafted_tokens(self) -> int: ...
    @property
    def accepted_tokens(self) -> int: ...
    @property
    def fault(self) -> str | None: ...  # why the engine has stopped

def probe_drafts(
    spec: ModelSpec, plan: Plan, backend: Backend, read: Callable[[str], NDArray[Any]], prompt: Sequence[int]
) -> tuple[list[int], list[float]]:
    """The two greedy tokens after a prompt and the MTP head's drafts; and each draft's logits, end to end."""

class Engine(_Bound):
    def __init__(self, spec: ModelSpec, plan: Plan, backend: Backend, read: Callable[[str], NDArray[Any]]) -> None:
        """Loads the model, calling `read` on this thread for each tensor of the engine format, then starts the loop."""
    def submit(self, request: Request, outbox: Outbox, guide: Outbox | None = None) -> int:
        """Returns the request's id. Raises RequestError for invalid input, and DeviceError after a fault.

        With a `guide`, its tokens and its finish reason go there too, and each sample waits for a call of `allow`.
        """
    def allow(self, request: int, mask: NDArray[np.uint32]) -> None:
        """Copies a guided request's next mask: one at first, and one after each update.

        As rows of a table, more may follow it: those after each of the update's drafts, as far as they go.
        """
    def fail(self, request: int, error: str) -> None:
        """As `cancel`, but the request ends with "error"."""
    def cancel(self, request: int) -> None:
        """Never blocks, and ignores a request that has ended."""
    def stats(self) -> Stats:
        """Never waits for a step."""
    def close(self) -> None:
        """Ends every request with "abort", stops the loop and frees the device. It may be called again.

        It does not wait for a step that has hung past step_timeout.
        """
