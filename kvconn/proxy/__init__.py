"""`kvconn proxy`: one OpenAI address in front of prefillers and decoders."""
