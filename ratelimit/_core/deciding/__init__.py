"""The one deciding operation of every store. Each module has a `.lua` twin that does the same in Redis."""
