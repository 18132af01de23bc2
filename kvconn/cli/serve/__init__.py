"""`kvconn serve`: prefillers, decoders and the proxy on one host."""
