"""A failure's message as one of a few labels. The log has the message itself."""

import re

# The first that matches counts. Peers' messages pass through here too, so this goes by their text.
CAUSES = {
    "other_model": "another model|other weights|was reset",
    "other_cache": "cache does not fit|another format|too little of a window",
    "no_ticket": "no kvconn ticket",
    "secret": "bad signature|another secret",
    "other_prompt": "another prompt",
    "bad_ticket": r"ticket is (mangled|malformed|a string|not for)|ticket has version",
    "lease_over": "lease is over",
    "timeout": r"did not answer|waited \S+ s",
    "damaged": "damaged|later release",
    "evicted": "evicted",
    "store_slow": "slower than the prompts|too slow|did not all reach",
    "no_backend": "no back end",
    "connection": "hung up|connect|refused",
    "no_room": "is full|[Nn]o space",
    "role": "kv_producer does not|cannot both|set the option store",
}


def cause_of(message: str) -> str:
    return next((name for name, text in CAUSES.items() if re.search(text, message)), "other")
