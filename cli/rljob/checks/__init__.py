"""`rljob data` and `rljob score`: the worker's own code, run on a manifest without training."""
