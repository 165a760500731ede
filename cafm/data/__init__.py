"""WebDataset shards: finding, reading and packing them."""
