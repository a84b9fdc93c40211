"""The programs inside trainer and generation pods."""
