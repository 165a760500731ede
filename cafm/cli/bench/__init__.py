"""Benchmarks. Each times its alternatives in turns, so its ratios hold on a busy machine too."""
