"""gRPC on the event loop itself, with libnghttp2 doing all of HTTP/2."""
