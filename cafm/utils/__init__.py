"""Helpers that know nothing of flow models: errors, files, seeds, precision and pictures."""
