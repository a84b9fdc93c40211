"""The children of the first rank, which deal with generation servers while the trainer computes. No torch in them."""
