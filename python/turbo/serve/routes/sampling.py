"""The fields that OpenAI's two completion routes and LMDeploy's /generate share."""

from typing import Annotated, Any

from pydantic import Field

from turbo.config import MAX_IMAGES, GenerationConfig
from turbo.serve.call import Body, Call, Stops, Temperature, TokenCount, TokenIds, TopK, TopP
from turbo.serve.settings import MAX_N
from turbo.text.messages import attachment
from turbo.text.prompt import Prompt, PromptOptions

Penalty = Annotated[float, Field(ge=-2, le=2)]


class StreamOptions(Body):
    include_usage: bool = False


class Tuned(Body):
    """Those that the Responses API has too."""

    model: str | None = None
    stream: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops | None = None

    # GenerationConfig's, under the same names.
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class Multiple(Body):
    """Those that the front of several replicas reads too."""

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    session_id: int = -1

    @property
    def session(self) -> int | None:
        return None if self.session_id == -1 else self.session_id


class Sampled(Multiple, Tuned):
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None

    # More of GenerationConfig's.
    logit_bias: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    min_new_tokens: Annotated[int, Field(ge=0, le=2**63)] | None = None
    stop_token_ids: TokenIds | None = None
    spaces_between_special_tokens: bool | None = None

    def call(self, prompt: Prompt, options: PromptOptions, logprobs: int | None) -> Call:
        fields = {name: getattr(self, name) for name in _SAME_NAMES}
        fields |= {"max_new_tokens": self.max_completion_tokens or self.max_tokens, "stop_words": self.stop}
        return Call(prompt, {**fields, "logprobs": logprobs, "random_seed": self.seed}, options, n=self.n)


class Illustrated(Sampled):
    """With LMDeploy's fields for images."""

    image_data: (
        Annotated[list[dict[str, Any] | str], Field(max_length=MAX_IMAGES, fail_fast=True)] | dict[str, Any] | str
    ) = Field([])  # the images of a plain prompt
    mm_processor_kwargs: dict[str, Any] = Field({})

    def call(self, prompt: Prompt, options: PromptOptions, logprobs: int | None) -> Call:
        given = self.image_data if isinstance(self.image_data, list) else filter(None, [self.image_data])
        images = [attachment(image, f"image_data[{i}]") for i, image in enumerate(given)]
        inner = self.mm_processor_kwargs.get("image")  # LMDeploy takes them by modality too
        image_options = self.mm_processor_kwargs | (inner if isinstance(inner, dict) else {})
        return super().call(prompt, options._replace(images=images, image_options=image_options), logprobs)


_SAME_NAMES = [name for name in Sampled.model_fields if name in GenerationConfig.__dataclass_fields__ and name != "n"]
