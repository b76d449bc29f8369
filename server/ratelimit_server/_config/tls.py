"""A listener's certificate, its key and the clients' authority: checked, and read again when they change."""

import asyncio
import ipaddress
import logging
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ratelimit._base import ConfigError
from ratelimit_server._config.settings import Settings

_log = logging.getLogger("ratelimit")


class Pems(NamedTuple):
    cert: bytes
    key: bytes
    client_ca: bytes | None


class Certificates:
    """Holds the last sound contents of the files, as `pems` for gRPC and as `context` for Python's ssl."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        self._problem = ""
        self._adopt(self._read())

    def refresh(self) -> bool:
        """Load the files if they have changed and are valid. Return whether that happened."""
        try:
            if changed := (pems := self._read()) != self.pems:
                self._adopt(pems)
                _log.info("TLS: now serving the new %s", self._cert)
        except ConfigError as error:
            if str(error) != self._problem:
                _log.error("TLS: keeping the old certificates: %s", error)
            self._problem = str(error)
            return False
        self._problem = ""
        return changed

    def reloading_context(self, protocol: str, *, demands_certificate: bool = False) -> ssl.SSLContext:
        """Return a context for Python's ssl, which loads changed files at each handshake.

        Unless it `demands_certificate`, mutual TLS lets a client without one as far as the health checks.
        """
        certificates = self

        # A swap during the handshake would keep the first context's sessions, and a client of a replaced
        # authority could go on resuming one.
        class Reloading(ssl.SSLContext):
            def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
                certificates.refresh()
                certificates.context.set_alpn_protocols([protocol])
                if demands_certificate and certificates.pems.client_ca:
                    certificates.context.verify_mode = ssl.CERT_REQUIRED
                return certificates.context.wrap_bio(*arguments, **options)

        return Reloading(ssl.PROTOCOL_TLS_SERVER)

    def _read(self) -> Pems:
        try:
            client_ca = self._client_ca.read_bytes() if self._client_ca else None
            return Pems(self._cert.read_bytes(), self._key.read_bytes(), client_ca)
        except OSError as error:
            raise ConfigError(f"{error.filename}: cannot read the TLS file: {error.strerror}") from None

    def _adopt(self, pems: Pems) -> None:
        context = self._checked_context()
        # OpenSSL reads the files by itself, so it may have checked other contents than these.
        if self._read() != pems:
            raise ConfigError(f"{self._cert}: the TLS files changed while they were read")
        self.pems, self.context = pems, context

    def _checked_context(self) -> ssl.SSLContext:
        def refuse_passphrase() -> str:
            raise ConfigError(f"{self._key}: the key has a passphrase; save it without one")

        _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._cert)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self._cert, self._key, refuse_passphrase)
        except OSError as error:
            reason = getattr(error, "reason", None) or "no key in PEM form"
            raise ConfigError(
                f"{self._key}: not a usable private key for {self._cert} ({reason.lower().replace('_', ' ')})"
            ) from None
        if self._client_ca:
            _trust(context, self._client_ca)
            # Calls need a client certificate, but health probes have none.
            context.verify_mode = ssl.CERT_OPTIONAL
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # grpcio too trusts an intermediate alone.
        return context


def _trust(context: ssl.SSLContext, file: Path) -> None:
    try:
        context.load_verify_locations(file)
    except OSError:
        raise ConfigError(f"{file}: not a certificate in PEM form") from None


def certificates_of(settings: Settings) -> Certificates | None:
    """Return None if TLS is off. Raise ConfigError if the settings conflict or a file is invalid."""
    if settings.tls_client_san and not settings.tls_client_ca:
        raise ConfigError("tls_client_san needs tls_client_ca, the authority that vouches for the name")
    if settings.tls_cert and settings.tls_key:
        return Certificates(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    if settings.tls_cert or settings.tls_key or settings.tls_client_ca:
        raise ConfigError("TLS needs both tls_cert and tls_key")
    return None


def bears_name(alternative_names: Iterable[str], wanted: str) -> bool:
    """Letter case counts only in a URI. In a certificate, `*.` stands for one label of a DNS name."""
    if "://" in wanted:
        return wanted in alternative_names
    accepted = (wanted.lower(), f"*.{wanted.lower().partition('.')[2]}")
    return any(name.lower() in accepted for name in alternative_names)


def client_names(transport: asyncio.BaseTransport) -> list[str] | None:
    """The alternative names in a connection's verified client certificate, if it has one."""
    certificate = transport.get_extra_info("peercert")
    if not certificate:
        return None
    names = certificate.get("subjectAltName", ())
    # Python spells an IPv6 address out, and grpcio shortens it. Either form may be the one that is required.
    short = [str(ipaddress.ip_address(name)) for kind, name in names if kind == "IP Address" and ":" in name]
    return [*(str(name) for _, name in names), *short]
