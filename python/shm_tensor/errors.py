"""What the package raises."""


class ShmTensorError(RuntimeError):
    """The base of this package's errors. Its text is the `cause`, then the `remedy`."""

    def __init__(self, cause: object = "", remedy: str = "") -> None:
        self.cause = str(cause)
        self.remedy = remedy
        super().__init__(f"{cause}. {remedy}" if remedy else cause)


class PeerLost(ShmTensorError):
    """The peer died, closed the channel or cannot be reached."""


class Timeout(ShmTensorError, TimeoutError):
    """A wait reached its deadline. A channel that has connected is still usable."""


class IntegrityError(ShmTensorError):
    """A checksum did not match, or the peer sent something impossible."""


class Unavailable(ShmTensorError):
    """One transport cannot work here. Private: callers catch ShmTensorError."""


class NoTransport(ShmTensorError):
    """Every transport that was tried is unavailable. Private: callers catch ShmTensorError."""

    reasons: dict[str, str]
    """Why, by the transport's name."""


def with_context(error: ShmTensorError, context: str) -> ShmTensorError:
    """Returns a copy of the error, with `context` before its cause. Private."""
    copy = type(error)(f"{context}: {error.cause}", error.remedy)
    vars(copy).update(vars(error) | vars(copy))
    return copy
