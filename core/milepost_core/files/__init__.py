"""Files as checkpoints: finding the tensors inside them, and putting them together again."""
