"""`rljob run`: the life cycle that the operator follows, with local processes in place of pods."""
