"""Gin files as values: read, overridden, checked and compared before gin sees them."""
