"""The real vLLM and SGLang on a CPU."""
