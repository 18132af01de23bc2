"""The transports, which move bytes from a prefiller's rank to a decoder's."""
