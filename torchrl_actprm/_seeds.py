"""Seeds derived from what is being sampled, never from the order in which it is computed."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is the same for the same parts in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
