"""Weights on disk: cafm's model files, and the public checkpoints of SiT, JiT and Z-Image."""
