"""The stored bytes. docs/format.md and docs/format-tree.md describe them."""
