"""The messages and stubs of the gRPC API, written by `make generate` from proto/ratelimit/v1."""
