"""Speed and memory, as ratios to peers in the same run. docs/reference/benchmarks.md has the method and the figures."""
