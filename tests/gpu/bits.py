import torch
from torch.utils._pytree import tree_map_only


def bits(value):
    """A form that is equal for two trees only if their tensors' types, shapes and bits are, on any device."""
    return tree_map_only(torch.Tensor, _tensor_bits, value)


def _tensor_bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    if plain.element_size() <= 8:
        plain = plain.view(getattr(torch, f"int{8 * plain.element_size()}"))
    return type(tensor), tensor.dtype, tuple(tensor.shape), plain.cpu().numpy().tobytes()
