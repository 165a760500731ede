"""`cafm pack`: from folders, tables, arrays or other shards to shuffled shards with a manifest."""
