"""Training backends, behind the one Engine interface."""
