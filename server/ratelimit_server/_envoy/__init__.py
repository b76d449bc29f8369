"""Stands in for envoyproxy/ratelimit: its service, its rule files and its environment."""
