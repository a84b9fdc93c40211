"""Real Kubernetes for tests: a control plane on loopback, or a whole node that runs pods."""
