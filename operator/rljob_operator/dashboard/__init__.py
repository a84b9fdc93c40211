"""The dashboard, and the keeping of the curves and samples that it shows."""
