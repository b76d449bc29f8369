"""Covers for other packages. Each module needs the package it is named for, so none is imported here."""
