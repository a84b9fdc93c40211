"""Records, the batch and statistics."""
