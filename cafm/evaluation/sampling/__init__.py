"""Sampling jobs: many samples written to a folder, resumably."""
