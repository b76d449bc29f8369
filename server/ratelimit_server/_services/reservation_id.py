"""A reservation's id names its receipt and repeats its charges, so that settling takes one round trip.

The store holds a proof of those charges, so an id that was altered settles nothing.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from typing import Final, NamedTuple

from google.protobuf.message import DecodeError

from ratelimit.v1.charge_pb2 import Charge
from ratelimit.v1.multi_service_pb2 import MultiServiceCheckRequest

_FORMAT: Final = "r"
"""Also keeps an id from starting with a dash, which a command line would take for an option."""


def _text_of(data: bytes) -> str:
    return _FORMAT + urlsafe_b64encode(data).decode().rstrip("=")


class ReservationId(NamedTuple):
    name: str
    secret: bytes
    charges: Sequence[Charge]
    tier: str

    def __str__(self) -> str:
        terms = MultiServiceCheckRequest(charges=self.charges, tier=self.tier).SerializeToString()
        return _text_of(bytes.fromhex(self.name) + self.secret + terms)

    @classmethod
    def parse(cls, text: str) -> "ReservationId":
        try:
            data = urlsafe_b64decode(text[1:] + "==")
            terms = MultiServiceCheckRequest.FromString(data[32:])
            if terms.charges and text == _text_of(data):  # Decoding skips stray characters.
                return cls(data[:16].hex(), data[16:32], terms.charges, terms.tier)
        except (ValueError, DecodeError):
            pass
        raise ValueError("not a reservation's id; send it just as `reserve` gave it")
