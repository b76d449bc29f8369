"""Numbers that the docs promise. They are stated here, so that a change in the code fails a test."""

MAX_MESSAGE_BYTES = 4 * 2**20
MAX_BODY_BYTES = 2**20
MAX_KEY_BYTES = 1024
MAX_BATCH_ITEMS = 1000
MAX_CHARGES = 128
MAX_ENTRIES = 4096
MAX_STREAMS = 1024
MAX_HEADER_BYTES = 16 * 2**10
MAX_DECODED_HEADER_BYTES = 128 * 2**10
MAX_FILE_BYTES = 4 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 500_000

GREETING_TIMEOUT = 10
READ_TIMEOUT = 10
STOP_GRACE = 5
RECOVERY = 2
"""Seconds from the return of Redis to exact answers."""
