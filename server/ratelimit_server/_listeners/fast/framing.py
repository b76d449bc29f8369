"""What gRPC adds to HTTP/2: a frame around the message, a deadline, and a status."""

import contextlib
import string
import zlib
from struct import Struct
from typing import Final, TypeAlias
from urllib.parse import quote

from grpc import StatusCode

from ratelimit_server._calls import MAX_MESSAGE_BYTES, CallError

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]

MAX_HEADER_BYTES: Final = 16 * 1024
FIELD_OVERHEAD: Final = 32
"""What HTTP/2 counts for each header, beside its name and value."""

CONTENT_TYPE: Final = b"application/grpc"
REPLY_HEADERS: Final[Headers] = ((b":status", b"200"), (b"content-type", CONTENT_TYPE))
OK_TRAILERS: Final[Headers] = ((b"grpc-status", b"0"),)

_PREFIX: Final = Struct(">BI")  # whether it is compressed, and its length
_PREFIX_SIZE, _pack_prefix = _PREFIX.size, _PREFIX.pack
_WINDOW_BITS: Final = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_UNESCAPED: Final = " " + string.punctuation.replace("%", "")
_MAX_STATUS_CHARACTERS: Final = 500  # Escaped, it still fits the 8 KiB that clients allow for trailers.


class NotGrpcError(CallError):
    """Has an HTTP status of its own, since any other kind of client would take 200 for success."""

    def __init__(self, status: bytes, message: str) -> None:
        super().__init__(StatusCode.INTERNAL, message)
        self.status = status


def check_is_grpc(headers: dict[bytes, bytes]) -> None:
    if headers.get(b"content-type", b"")[: len(CONTENT_TYPE) + 1].rstrip(b"+;") != CONTENT_TYPE:
        raise NotGrpcError(b"415", "the content type must be application/grpc")
    if headers[b":method"] != b"POST":
        raise NotGrpcError(b"405", "a call must be a POST")


def framed(message: bytes) -> bytes:
    return _pack_prefix(0, len(message)) + message


def first_frame_size(body: bytes | bytearray) -> int:
    """How many bytes the first message and its prefix take, as far as is known yet."""
    length: int = _PREFIX.unpack_from(body)[1] if len(body) >= _PREFIX_SIZE else 0
    if length > MAX_MESSAGE_BYTES:
        raise _too_large()
    return _PREFIX_SIZE + length


def check_beginning(body: bytes | bytearray) -> None:
    """Refuse, before the rest arrives, a request that cannot be one message within the limit."""
    if len(body) > first_frame_size(body):
        raise CallError(StatusCode.INTERNAL, "a unary call takes one message")


def unframed(body: bytes | bytearray, headers: dict[bytes, bytes]) -> bytes:
    """The one message of a request that has ended."""
    message = body[_PREFIX_SIZE:] if type(body) is bytes else bytes(body[_PREFIX_SIZE:])
    if (size := len(message)) <= MAX_MESSAGE_BYTES and body.startswith(_pack_prefix(0, size)):
        return message
    check_beginning(body)
    if len(body) < _PREFIX_SIZE or len(message) < _PREFIX.unpack_from(body)[1]:
        raise CallError(StatusCode.INTERNAL, "the request ended before its message did")
    encoding = headers.get(b"grpc-encoding")
    if body[0] != 1 or encoding in (None, b"identity"):
        raise CallError(
            StatusCode.INTERNAL, "the message is marked as compressed, but no grpc-encoding says how"
        )
    if encoding not in _WINDOW_BITS:
        accepted = [("grpc-accept-encoding", "identity,deflate,gzip")]
        raise CallError(StatusCode.UNIMPLEMENTED, "compress with gzip or deflate, or not at all", accepted)
    return _inflated(message, _WINDOW_BITS[encoding])


def _inflated(message: bytes, window_bits: int) -> bytes:
    inflater = zlib.decompressobj(window_bits)
    with contextlib.suppress(zlib.error):
        if len(inflated := inflater.decompress(message, MAX_MESSAGE_BYTES + 1)) > MAX_MESSAGE_BYTES:
            raise _too_large()
        if inflater.eof and not inflater.unused_data:
            return inflated
    raise CallError(StatusCode.INTERNAL, "the message does not decompress")


def _too_large() -> CallError:
    return CallError(StatusCode.RESOURCE_EXHAUSTED, f"the message is over {MAX_MESSAGE_BYTES:,} bytes")


def status_fields(error: CallError) -> Headers:
    text = quote(str(error)[:_MAX_STATUS_CHARACTERS].strip(), _UNESCAPED, errors="replace")
    fields = (("grpc-status", str(error.code.value[0])), ("grpc-message", text), *error.trailers)
    return tuple((name.encode(), value.encode()) for name, value in fields)


def refusal(error: CallError) -> Headers:
    """A whole response, which has no message."""
    start = (
        ((b":status", error.status), (b"allow", b"POST")) if type(error) is NotGrpcError else REPLY_HEADERS
    )
    return (*start, *status_fields(error))
