"""The megatron backend. Imported only when a model asks for it."""
