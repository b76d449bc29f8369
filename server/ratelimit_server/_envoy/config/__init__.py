"""The rule files, variables and xDS resources of envoyproxy/ratelimit."""
