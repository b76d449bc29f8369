"""The arithmetic. Each module has a `.lua` twin that gives the same answers inside Redis."""
