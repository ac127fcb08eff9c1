"""Whatever goes wrong with a request, as the status and body that its client understands."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from turbo.errors import DeviceError, Error, OutOfMemoryError, PromptTooLongError
from turbo.serve.wire import DONE, event, json_response

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 404: "not_found_error"}
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`param` is the field at fault, and `code` OpenAI's word for the fault."""
        super().__init__(message)
        self.status, self.message, self.param, self.code, self.headers = status, message, param, code, headers

    @property
    def type(self) -> str:
        return "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")

    def flat(self) -> dict[str, Any]:
        """LMDeploy's form."""
        return {"message": self.message, "type": self.type, "code": self.status, "param": self.param, "object": "error"}

    def openai(self) -> dict[str, Any]:
        inner = {"message": self.message, "type": self.type, "param": self.param, "code": self.code}
        return {**self.flat(), "error": inner}

    def anthropic(self) -> dict[str, Any]:
        inner = {"type": _ANTHROPIC_TYPES.get(self.status, self.type), "message": self.message}
        return {**self.flat(), "type": "error", "error": inner}

    def last_events(self) -> bytes:
        """How LMDeploy ends a stream that has failed."""
        return event({"error": self.flat()}) + DONE

    def response(self, path: str) -> Response:
        body = self.anthropic() if path.startswith(("/v1/messages", "/anthropic/")) else self.openai()
        return json_response(body, self.status, self.headers)


def invalid(param: str, problem: str) -> ApiError:
    """A 400 whose message begins with the field: invalid("n", "must be positive")."""
    return ApiError(400, f"{param} {problem}", param=param)


def overloaded(message: str) -> ApiError:
    return ApiError(503, message, headers={"retry-after": "1"})


def failed_reply(message: str, fault: bool) -> ApiError:
    advice = "loosen logit_bias or stop_token_ids with min_new_tokens, or simplify the schema or regular expression"
    return ApiError(500, message) if fault else ApiError(400, f"{message}: {advice}")


def naming_field(problem: Error, names: Mapping[str, str]) -> ApiError:
    """The engine's refusals begin with the field at fault. `names` has the client's name for each field."""
    path = re.match(r"(\w+)([\w.\[\]]*)", message := str(problem))
    if not path or path[1] not in names:
        return api_error(problem)
    return ApiError(400, names[path[1]] + message[path.end(1) :], param=names[path[1]] + path[2])


def api_error(problem: Exception) -> ApiError:
    match problem:
        case ApiError():
            return problem
        case PromptTooLongError():
            return ApiError(400, str(problem), code="context_length_exceeded")
        case DeviceError() | OutOfMemoryError():
            return ApiError(503, str(problem))
        case Error():
            return ApiError(400, str(problem))
        case RequestValidationError():
            return _invalid_body(problem)
        case HTTPException():
            cause = f": {problem.__cause__}" if problem.__cause__ else ""
            return ApiError(problem.status_code, f"{problem.detail}{cause}", headers=problem.headers)
    logger.error("a request failed through a fault in turbo; please report it", exc_info=problem)
    return ApiError(500, f"the server failed with {type(problem).__name__}; its log has the details")


def _invalid_body(problem: RequestValidationError) -> ApiError:
    """A field that may take several forms fails once for each. The form that matched furthest is the one meant."""
    errors = problem.errors()
    if errors[0]["type"] == "json_invalid":
        where, why = errors[0]["loc"][-1], errors[0]["ctx"]["error"]
        return ApiError(400, f"the body is not valid JSON: {why}, at character {where}")
    fields = [_field(error, problem.body) for error in errors]
    field = max((name for name in fields if name.startswith(fields[0])), key=len)
    if not field:
        return ApiError(400, "the body must be a JSON object")
    reasons = dict.fromkeys(error["msg"] for error, name in zip(errors, fields, strict=True) if name == field)
    return ApiError(400, f"{field}: {', or '.join(reasons)}", param=field)


def _field(error: Mapping[str, Any], value: Any) -> str:
    """As in `messages[2].role`. Pydantic's location also names the forms that it tried, which are in no body."""
    path, parts = "", error["loc"][1:]
    for depth, part in enumerate(parts, 1):
        if isinstance(value, list) and isinstance(part, int) and part < len(value):
            path, value = f"{path}[{part}]", value[part]
        elif isinstance(value, dict) and (part in value or (depth == len(parts) and error["type"] == "missing")):
            path, value = f"{path}.{part}", value.get(part)
    return path.removeprefix(".")
