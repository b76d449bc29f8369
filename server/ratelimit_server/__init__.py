"""The rate-limit server. Its public surface is the `ratelimit` command and the gRPC API."""
