"""The errors that callers are expected to handle."""


class StreamrankError(Exception):
    """An error that the user can correct. The message names the cause."""


class EventError(StreamrankError, ValueError):
    """An invalid event.

    `index` is its zero-based position in the input, and `reason` is a fixed label such as "shape".
    """

    def __init__(self, message: str, index: int = 0, reason: str = "shape") -> None:
        super().__init__(message)
        self.index = index
        self.reason = reason


class OptionError(StreamrankError, ValueError):
    """An option is unknown, out of range, or conflicts with another or with stored counts."""


class DisconnectedError(StreamrankError, ValueError):
    """With `prior=0`, the comparisons do not determine finite scores."""


class RegistryUnavailableError(StreamrankError):
    """The Schema Registry failed or did not respond. Decoding the same records may be retried."""
