"""The `code` reward: a completion's program against its row's tests, in the sandbox."""
