"""Everything interchangeable. The registry imports every module here."""
