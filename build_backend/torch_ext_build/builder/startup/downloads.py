"""Makes a setup.py's download of a prebuilt wheel fail with 404, so that it compiles."""

from __future__ import annotations

from typing import Any

NO_WHEELS_VARIABLE = "_TORCH_EXT_BUILD_NO_WHEELS"


def refuse_wheels(request: Any) -> None:
    """Patch `urllib.request.urlretrieve` to answer 404 for any wheel."""
    original = request.urlretrieve

    def urlretrieve(url: str, *args: Any, **named: Any) -> Any:
        if str(url).endswith(".whl"):
            raise request.HTTPError(url, 404, "torch-ext-build compiles it instead", {}, None)
        return original(url, *args, **named)

    request.urlretrieve = urlretrieve
