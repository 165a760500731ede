"""Lines of public models: how each one's files are read, sampled and exported."""
