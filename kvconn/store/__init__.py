"""The store: engines save the KV of prompts as entries, and load each other's prefixes."""
