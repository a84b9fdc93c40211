"""Keeps each job's pods and objects as its life cycle wants them."""
