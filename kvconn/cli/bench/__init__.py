"""`kvconn bench`, which reports every figure beside a limit or a peer measured in the same run.

`command` picks one of these benchmarks:

    sweep                hand-offs and the store on synthetic caches; the default
    client               when a client gets its first two tokens, against one plain engine
    compression          the codec on a model's real KV
    fleet                what hundreds of peers cost an engine, and how loads share a slow link
    proxy                the latency that the proxy adds
    sglang               the store against SGLang's own storage backends
    sglang_handoff       hand-offs against SGLang's own transfer backends
    vllm_conversations   many turns in real vLLM servers, with histories that the GPU cannot hold
    vllm_decode          what saving generated tokens costs a real vLLM server
    vllm_handoff         hand-offs between real vLLM servers
    vllm_store           the store in real vLLM servers

docs/benchmarks.md gives the method and the results.
"""
