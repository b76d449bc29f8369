"""Measures the speed and the size of the limiters. docs/performance.md explains the method."""
