"""Whole cohorts: `cohort` finds the scans, `journal` remembers and summarises them, and `run` corrects them."""
