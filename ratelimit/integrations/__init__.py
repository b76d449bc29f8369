"""Covers for other packages. Each module needs the package that it is named for, and none is imported here."""
