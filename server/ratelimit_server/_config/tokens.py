"""Reads the `tokens` of a configuration. No message here repeats a secret."""

from collections.abc import Collection, Mapping
from pathlib import Path

from ratelimit._base import quoted
from ratelimit._config import Value, suggestion
from ratelimit_server._config.access import Token, digest_of

_KEYS = ("env", "file", "role", "limiters", "domains")


def read_tokens(listed: Value, environ: Mapping[str, str], limiters: Collection[str]) -> tuple[Token, ...]:
    tokens: dict[bytes, Token] = {}
    for value in listed.items():
        fields = value.entries()
        # The error leaves it out, as it may be a secret.
        if unknown := [key for key in fields if key not in _KEYS]:
            raise value.error(f"unknown key; {suggestion(unknown[0].lower(), _KEYS)}")
        if "role" not in fields:
            raise value.error("the role is missing; add `role: use` or `role: admin`")
        token = Token(
            digest_of(_secret(value, fields, environ)),
            admin=fields["role"].choice(["use", "admin"]) == "admin",
            limiters=_names(fields.get("limiters"), limiters),
            domains=_names(fields.get("domains"), None),
        )
        if tokens.setdefault(token.digest, token) is not token:
            raise value.error("an earlier token has the same secret; give each its own")
    if not tokens:  # A template that rendered to nothing must not open the server.
        raise listed.error(
            "lists no token; add one such as `- {env: APP_TOKEN, role: use}`, or remove the key"
        )
    return tuple(tokens.values())


def token_files(listed: Value) -> list[Path]:
    return [file.path_on_disk() for value in listed.items() if (file := value.entries().get("file"))]


def _secret(value: Value, fields: Mapping[str, Value], environ: Mapping[str, str]) -> str:
    if ("env" in fields) == ("file" in fields):
        raise value.error("a token needs either `env: VARIABLE` or `file: PATH`")
    if "env" in fields:
        source, secret = fields["env"], environ.get(fields["env"].text(), "")
    else:
        source = fields["file"]
        try:
            secret = source.path_on_disk().read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise source.error(f"cannot read the file: {error.strerror}") from None
    if not (secret := secret.strip()):
        raise source.error("names a variable or a file that is unset or empty; put the secret there")
    if not (secret.isascii() and secret.isprintable()):
        raise source.error("the secret must be one line of ASCII text")
    return secret


def _names(listed: Value | None, known: Collection[str] | None) -> frozenset[str] | None:
    if listed is None:
        return None
    for item in listed.items():
        if known is not None and item.text() not in known:
            raise item.error(f"no limiter is named {quoted(item.text())}; {suggestion(item.text(), known)}")
    return frozenset(item.text() for item in listed.items())
