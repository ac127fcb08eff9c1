"""What every API is translated onto: a Call going in, and a Writer for what comes out."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from turbo._fields import INT_MAX
from turbo._reply import Response
from turbo.serve.errors import ApiError
from turbo.serve.settings import MAX_STOP_LENGTH, MAX_STOPS
from turbo.text.prompt import Prompt, PromptOptions


class Call(NamedTuple):
    """Asks for `n` replies to one prompt."""

    prompt: Prompt
    fields: Mapping[str, Any]  # GenerationConfig's; None leaves one to the server's defaults
    options: PromptOptions = PromptOptions()
    names: Mapping[str, str] = {}  # the client's name for a field, where it is not the engine's
    n: int = 1


class WholeWriter(Protocol):
    def whole(self, replies: list[Response]) -> Any:
        """The body, as JSON values."""


class Writer(WholeWriter, Protocol):
    """Writes one request's answer: by `whole` alone, or by `begin`, any number of `piece`s, and `end` or `fail`.

    A reply's `index` is its place in the request. A reply that failed never comes here: it becomes an ApiError.
    """

    @property
    def keep_alive(self) -> bytes:
        """What a stream sends while it has nothing to say. May be empty."""

    def begin(self, input_tokens: int) -> bytes: ...

    def piece(self, piece: Response) -> bytes:
        """May be empty. A reply's last piece has its `finish_reason`."""

    def end(self) -> bytes: ...

    def fail(self, error: ApiError) -> bytes: ...


class Body(BaseModel):
    """A request's JSON, or a part of it. Unknown fields are ignored, and null is the same as leaving a field out."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


def _stop_list(given: Any) -> Any:
    stops = [given] if isinstance(given, str) else given
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


_T = TypeVar("_T")
Items = Annotated[list[_T], Field(fail_fast=True)]  # a million bad items make one error
TokenCount = Annotated[int, Field(ge=1, le=2**63)]
TokenIds = Items[Annotated[int, Field(ge=0, le=INT_MAX, strict=True)]]
Temperature = Annotated[float, Field(ge=0, le=2)]
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=0, le=2**63)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(_stop_list),
]
