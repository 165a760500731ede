"""What components promise, the registry that finds them, and the edge of a network."""
