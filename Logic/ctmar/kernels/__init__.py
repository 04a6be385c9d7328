"""Numerical operations, each with one entry point and a kernel per device."""
