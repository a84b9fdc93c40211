"""The deepspeed backend. Imported only when a model asks for it."""
