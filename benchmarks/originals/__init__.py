"""The baselines against their original code."""
