"""Sweeps: a job for each combination of values, run a few at a time, and the table that compares them."""
