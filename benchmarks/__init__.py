"""Measures the speed and the size of the limiters. docs/operating/performance.md explains the method."""
