"""Errors, values, seeds and files; jobs, their keys, and the identity of code."""
