import pytest
import torch
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

from lapa2_ext.ops import kernels
from lapa2_ext.ops.products import thin_products

pytestmark = pytest.mark.skipif(kernels.extension().cpu == "portable", reason="needs SIMD")


class Calls(TorchDispatchMode):
    ours = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ours += func is torch.ops.lapa2_kernels.linear.default
        return func(*args, **(kwargs or {}))


CASES = {  # the product, and whether the kernel takes it
    "linear": (lambda x, w, b: linear(x.view(5, 1, 70), w, b), True),
    "no bias": (lambda x, w, b: linear(x, w, None), True),
    "conv1d": (lambda x, w, b: torch.addmm(b, x, w.t().contiguous()), True),
    "sliced": (lambda x, w, b: linear(x[:, :30], w[:, :30], b), True),
    "scaled": (lambda x, w, b: torch.addmm(b, x, w.t(), alpha=2), False),
    "a matrix as the bias": (lambda x, w, b: torch.addmm(b.expand(5, -1), x, w.t()), False),
    "no stride of 1": (lambda x, w, b: linear(x[:, ::2], w[:, ::2], b), False),
    "many rows": (lambda x, w, b: linear(x.repeat(20, 1), w, b), False),
    "float64": (lambda x, w, b: linear(x.double(), w.double(), b.double()), False),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_products_equal_float64(case):
    product, taken = CASES[case]
    torch.manual_seed(0)
    operands = torch.randn(5, 70), torch.randn(33, 70), torch.randn(33)
    with thin_products(5, like=operands[1]), Calls() as calls:
        out = product(*operands)
    assert calls.ours == taken
    expected = product(*(operand.double() for operand in operands))
    torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_bfloat16_is_summed_in_float32():
    x, weight, bias = (torch.randn(*shape).bfloat16() for shape in ([3, 700], [33, 700], [33]))
    with thin_products(3, like=weight), Calls() as calls:
        out = linear(x, weight, bias)
        with pytest.raises(RuntimeError, match="dtype"):  # torch's own message
            linear(x.float(), weight, bias)
    assert (calls.ours, out.dtype) == (1, torch.bfloat16)
    expected = linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=2**-8)


def test_gradients_stay_with_torch():
    weight = torch.ones(3, 4, requires_grad=True)
    with thin_products(2, like=weight):
        linear(torch.ones(2, 4), weight, None).sum().backward()
    assert torch.equal(weight.grad, torch.full((3, 4), 2.0))
