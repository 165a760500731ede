"""Benchmarks. Each compares within one run, interleaved, so its ratios hold on a busy machine too."""
