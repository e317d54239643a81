"""The files that torch.save writes, and the pickle inside them."""
