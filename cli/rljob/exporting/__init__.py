"""`rljob export`: from a checkpoint to a model, in one process."""
