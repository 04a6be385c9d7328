"""Scans and results as MRML nodes. Nothing here imports Qt."""
