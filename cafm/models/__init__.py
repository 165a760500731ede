"""A trained model: how it is sampled, saved, loaded and exported."""
