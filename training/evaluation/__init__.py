"""Judging methods, on simulated cases and by the papers' protocols."""
