"""What scores a completion. Only `model` imports torch."""
