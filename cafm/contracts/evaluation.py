"""Scoring samples."""

KINDS: dict[str, type] = {}
