"""An LLM inference engine for V100s, RTX 2080 Tis, newer GPUs and plain CPUs."""

from turbo._reply import Response
from turbo.config import ChatTemplateConfig, EngineConfig, GenerationConfig, TurbomindEngineConfig, VisionConfig
from turbo.engine import Engine
from turbo.errors import DeviceError, Error, ModelError, OutOfMemoryError, RequestError
from turbo.pipeline import Pipeline, Session, pipeline

__all__ = [
    "ChatTemplateConfig",
    "DeviceError",
    "Engine",
    "EngineConfig",
    "Error",
    "GenerationConfig",
    "ModelError",
    "OutOfMemoryError",
    "Pipeline",
    "RequestError",
    "Response",
    "Session",
    "TurbomindEngineConfig",
    "VisionConfig",
    "pipeline",
]
