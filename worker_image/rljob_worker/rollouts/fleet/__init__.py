"""The generation servers, as the trainer sees them."""
