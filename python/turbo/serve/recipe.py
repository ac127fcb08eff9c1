"""All that it takes to load a model and serve it, in this process or in a replica's."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from typing import Any, NamedTuple

from turbo._sampling import recommended_sampling
from turbo.config import ChatTemplateConfig, EngineConfig
from turbo.engine import Engine
from turbo.serve.service import Service
from turbo.serve.settings import ServerConfig


class Recipe(NamedTuple):
    model: str
    name: str  # in requests
    engine: EngineConfig
    template: ChatTemplateConfig
    server: ServerConfig
    sampling: Mapping[str, Any] | None  # a generation_config.json; None for the model's own

    def load(self) -> Engine:
        return Engine._with_template(self.model, self.engine, self.template)

    def service(self, engine: Engine) -> AbstractContextManager[Service]:
        sampling = engine._runtime.generation_defaults if self.sampling is None else self.sampling
        return closing(Service(engine, self.server, self.name, recommended_sampling(sampling)))
