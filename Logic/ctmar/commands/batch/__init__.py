"""Whole cohorts: `cohort` names the outputs, `plan` sees what is left to do, `run` does it, and `summary` tells."""
