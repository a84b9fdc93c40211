"""From the files that users have to token ids. Nothing here imports torch."""
