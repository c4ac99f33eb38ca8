"""All randomness is a function of the run's seed and a place in the run, so there is no generator state to save."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """63 bits that are independent for different parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
