"""The spaces in which samples are compared."""
