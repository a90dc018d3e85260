"""Finds the SHM_TENSOR_* variables that cannot be read."""

from collections.abc import Callable

from .._settings import parse_switch, read_variable, set_up_logging


def bad_variables(with_extension: bool) -> list[str]:
    """Returns an error for each bad variable. A channel's are checked only with the extension."""
    readers: list[Callable[[], object]] = [
        set_up_logging,
        lambda: read_variable("SHM_TENSOR_LAUNCH_CHECK", parse_switch),
    ]
    if with_extension:
        from .._connect.options import resolve_settings

        readers.append(lambda: resolve_settings({}))
    errors = []
    for read in readers:
        try:
            read()
        except ValueError as error:
            errors.append(str(error))
    return errors
