"""Checkpoints: written in the background, committed by a last file, checked before they are trusted."""
