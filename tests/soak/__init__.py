"""Random faults on real vLLM servers: python -m tests.soak --help."""
