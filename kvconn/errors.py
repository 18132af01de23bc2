"""Bad arguments raise ValueError. Whatever a peer or a ticket causes raises TransferError."""


class TransferError(RuntimeError):
    """A hand-off cannot happen, or did not. The message names the cause."""


class StoreError(TransferError):
    """A store is out of reach, full, or refuses. The message names the cause, never a password."""
