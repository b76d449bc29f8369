"""The store that counts in this process."""
