"""Compares tensors bit for bit, where `==` would take -0 for 0 and no NaN for itself."""

import torch


def assert_same_bytes(found, expected):
    def described(tensors):
        return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}

    def bits(tensor):
        return tensor.detach().contiguous().view(-1).view(torch.uint8)

    assert expected
    assert described(found) == described(expected)
    assert [name for name in expected if not torch.equal(bits(found[name]), bits(expected[name]))] == []
