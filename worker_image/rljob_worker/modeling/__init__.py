"""Runs a transformers model on packed sequences. Shared by the engines and the built-in generator."""
