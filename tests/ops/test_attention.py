import torch
import torch.nn.functional as F

from selfsup.ops.attention import attention


def test_bf16_products_match_the_fused_kernel_in_float64():
    exact = [torch.randn(2, 3, n, 8).bfloat16().double() for n in (4, 9, 9)]
    rough = [part.bfloat16().requires_grad_() for part in exact]
    exact = [part.requires_grad_() for part in exact]
    weights = torch.randn(2, 3, 4, 8)
    results = []
    for function, inputs in (
        (attention, rough),
        (F.scaled_dot_product_attention, exact),
    ):
        output = function(*inputs)
        gradients = torch.autograd.grad((output * weights).sum(), inputs)
        results.append([value.double() for value in (output, *gradients)])
    torch.testing.assert_close(*results, atol=0.04, rtol=0.02)
