"""The rule files and variables of envoyproxy/ratelimit."""
