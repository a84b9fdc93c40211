"""Weights on their way from the trainer to a folder or a generation server."""
