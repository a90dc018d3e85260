"""What a channel raises."""


class ShmTensorError(RuntimeError):
    """The base of this package's errors."""


class PeerLost(ShmTensorError):
    """The peer died, closed the channel or cannot be reached."""


class Timeout(ShmTensorError, TimeoutError):
    """A wait reached its deadline. The channel is still usable."""


class IntegrityError(ShmTensorError):
    """A checksum did not match, or the peer sent something impossible."""


class Unavailable(ShmTensorError):
    """One transport cannot work here. Private: callers catch ShmTensorError."""
