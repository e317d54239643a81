"""Cutting tensors into chunks, coding them, and the pipelines that write and read them."""
