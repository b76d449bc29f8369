"""Who may make which call. Every listener goes through this."""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Caller(NamedTuple):
    """What a listener knows of a call's origin."""

    authorization: str | None
    """The header of that name."""
    on_loopback: bool
    """Whether the listener is bound to loopback or a Unix socket. The peer's own address proves nothing."""
    certificate: Sequence[str] | None = None
    """The alternative names in the client's verified certificate, if it showed one."""


@dataclass(frozen=True, slots=True)
class Token:
    digest: bytes = field(repr=False)
    """From `digest_of`. The secret itself is not kept."""
    admin: bool = False
    limiters: frozenset[str] | None = None
    domains: frozenset[str] | None = None
    """Envoy's. A token that lists limiters or domains reaches nothing else."""
    narrowed: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "narrowed", self.limiters is not None or self.domains is not None)

    def reaches_domain(self, domain: str) -> bool:
        return not self.narrowed or domain in (self.domains or ())


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).digest()


def find_token(tokens: Sequence[Token], authorization: str | None) -> Token | None:
    """Takes the same time however much of a secret is right, and whichever token it is."""
    scheme, _, secret = (authorization or "").strip().partition(" ")
    offered, found = digest_of(secret.strip()), None
    for token in tokens:
        if hmac.compare_digest(token.digest, offered):
            found = token
    return found if scheme.lower() == "bearer" else None
