"""The exceptions that turbo raises. The runtime's C++ errors arrive as these too."""


class Error(Exception):
    """Base of all of turbo's errors. Raised as it is for a setting that makes no sense."""


class ModelError(Error):
    """A model cannot be found, fetched, read or converted."""


class RequestError(Error):
    """A request is invalid. The engine goes on serving."""


class PromptTooLongError(RequestError):
    """A prompt leaves no room for a reply in the session's `limit`. For a huge one, `tokens` is an estimate."""

    def __init__(self, message: str, tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens
        self.limit = limit


class OutOfMemoryError(Error):
    """The model and the settings need more memory than the device has."""


class DeviceError(Error):
    """The device is missing, unsupported or has faulted."""
