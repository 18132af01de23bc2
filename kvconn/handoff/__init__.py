"""The hand-off: a decoder pulls a prompt's KV from a prefiller, under a lease."""
