"""The types that components of your own take and return. They are defined in `cafm.core.contracts`."""
