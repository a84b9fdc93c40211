"""What turns prompts into completions: the backends, and the server in front of them."""
