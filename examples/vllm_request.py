"""Do a router's job for one request: prefill on one vLLM server, then decode on another."""

import argparse
import json
import urllib.request


def complete(server: str, body: dict) -> dict:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


def hand_off(prefiller: str, decoder: str, body: dict) -> dict:
    prefill_only = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    prefill_reply = complete(prefiller, body | prefill_only)
    # These parameters hold the ticket, with which the decoder loads the prompt's KV.
    params = prefill_reply["kv_transfer_params"]
    return complete(decoder, body | {"kv_transfer_params": params})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--prefiller", default="http://127.0.0.1:8100")
    parser.add_argument("--decoder", default="http://127.0.0.1:8200")
    args = parser.parse_args()
    reply = hand_off(args.prefiller, args.decoder, {"prompt": args.prompt, "max_tokens": 32})
    print(reply["choices"][0]["text"])
