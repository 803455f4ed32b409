"""Scores, held-note checks and the report."""
