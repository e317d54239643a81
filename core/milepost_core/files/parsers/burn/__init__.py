"""Burn's records and packs, and the encodings that they use."""
