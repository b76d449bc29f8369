"""The one table of methods, which feeds every listener."""

from typing import Final

from ratelimit_server._services import limiters

METHODS: Final = {method.path: method for method in limiters.METHODS}
