"""How tensors are described to the kernels."""

from itertools import permutations, product

import torch
from fastexit.ops.row_layout import as_matrix


def test_a_matrix_is_what_reshape_gives_and_is_copied_no_more_often():
    for shape, order, step in product(product((1, 2, 3), repeat=3), permutations(range(3)), (1, 2)):
        sliced = torch.randn(shape[0], shape[1] * step, shape[2])[:, ::step].permute(order)
        for tensor in (sliced, sliced[:1].expand_as(sliced), sliced[..., :1].expand_as(sliced)):
            expected = tensor.reshape(-1, tensor.shape[-1])
            matrix = as_matrix(tensor)
            alive, strides = matrix["data"], (matrix["row_stride"], matrix["round_stride"])
            assert alive.as_strided(expected.shape, strides).equal(expected)
            assert (alive is tensor) == (expected.data_ptr() == tensor.data_ptr())
