"""The engine behind hf, fsdp and mock, made of torch's own parts."""
