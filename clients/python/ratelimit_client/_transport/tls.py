"""How a client trusts its server, and proves who it is."""

import ssl
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc

from ratelimit._base import BadValueError


@dataclass(frozen=True, slots=True, kw_only=True)
class TLS:
    """Paths of PEM files, which a client reads when it is made."""

    ca: str | PathLike[str] | None = None
    """The authorities to trust, in place of the public ones."""
    cert: str | PathLike[str] | None = None
    """Mutual TLS needs this certificate and its `key`."""
    key: str | PathLike[str] | None = None
    server_name: str | None = None
    """The name that the server's certificate must bear, if not the target's host."""

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise BadValueError("mutual TLS needs both a certificate and its key")


def checked_tls(tls: bool | TLS | None) -> TLS | None:
    if tls is None or isinstance(tls, TLS):
        return tls
    if not isinstance(tls, bool):
        raise BadValueError(f"tls must be True, False or TLS(ca=PATH), not {type(tls).__name__}")
    return TLS() if tls else None


def credentials_of(tls: TLS) -> grpc.ChannelCredentials:
    """Check the files now. gRPC would notice a bad one only on connecting, which looks like an outage."""
    ca, cert, key = _certificates(tls.ca, "ca"), _certificates(tls.cert, "cert"), _read(tls.key, "key")

    def refuse_passphrase() -> str:
        raise BadValueError(f"{tls.key}: the key has a passphrase; save it without one")

    if tls.cert is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(tls.cert, tls.key, refuse_passphrase)
        except OSError:
            raise BadValueError(f"{tls.key}: not the private key of {tls.cert} in PEM form") from None
    return grpc.ssl_channel_credentials(ca, key, cert)


def _certificates(file: str | PathLike[str] | None, argument: str) -> bytes | None:
    if (pem := _read(file, argument)) is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
        except OSError:
            raise BadValueError(f"{file}: not a certificate in PEM form") from None
    return pem


def _read(file: str | PathLike[str] | None, argument: str) -> bytes | None:
    if file is None:
        return None
    # The message leaves out the value, which may be a private key.
    if not isinstance(file, str | PathLike) or "-----BEGIN" in str(file):
        raise BadValueError(f"the TLS {argument} must be a file's path, not its contents")
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise BadValueError(f"{file}: cannot read the TLS {argument}: {error.strerror}") from None
