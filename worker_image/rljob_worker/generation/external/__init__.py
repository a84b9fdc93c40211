"""vLLM and SGLang, each as a child process on loopback."""
