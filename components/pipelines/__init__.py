"""What the families of diffusers' pipelines share. Each family's own conventions are in `families/`."""
