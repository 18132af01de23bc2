import importlib.util

# scripts/test installs vLLM. Without it, the rest of the suite still runs.
collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*.py"]
