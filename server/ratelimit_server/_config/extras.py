"""Optional parts of the package."""

from importlib.util import find_spec
from typing import Final

_MODULES: Final = {"fast": "ngh2", "otel": "opentelemetry.exporter.otlp.proto.http"}


def is_installed(extra: str) -> bool:
    try:
        return find_spec(_MODULES[extra]) is not None
    except ModuleNotFoundError:  # A parent package is missing.
        return False
