"""Operators on strings. The host converts them, and kernels match and count."""
