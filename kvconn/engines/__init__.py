"""The engine adapters, which fit kvconn to vLLM, SGLang and transformers.

Only the modules in this package import an engine.
"""
