"""Each translated operation gives the bits of torch's own kernel, in any layout and on special values."""

import math

import pytest
import torch

from decentralised_ppo.graphs.cpu_backend import Recording
from decentralised_ppo.graphs.cpu_elementwise import MAX_ELEMENT_COUNT, TRANSLATIONS, Assembler
from decentralised_ppo.graphs.cpu_program import build_program

SPECIAL_VALUES = torch.tensor([0, 1, -1, 0.1, 1e-42, 3e38, math.inf, -math.inf, math.nan])
LAYOUTS = {
    "contiguous": lambda x, y: (x, y),
    "transposed": lambda x, y: (x.t(), y.t()),
    "broadcast": lambda x, y: (x[2:, ::2], y[3, ::2]),
    "scalar": lambda x, y: (x, y[0, 0]),
}


def update_in_place(x, y):
    copies = [x.clone(), y.clone()]
    torch._foreach_add_(copies, 0.1)
    torch._foreach_mul_(copies, y[(0,) * y.dim()])
    copies[0][1:].sub_(y if y.dim() < 2 else y[1:]).clamp_(max=0.3)
    copies[0][:, 0] = copies[0][:, 1]
    return [*copies, x.clone().logical_and_(y)]


TRANSLATED = {
    "arithmetic": lambda x, y: [x + y, x - y, x * y, x / y, -x, x.reciprocal(), x.square(), x**1],
    "numbers": lambda x, y: [x + 0.1, x - 3, 0.7 - x, x * 1e-3, x / 3, x * True, x * 1e-50, x + (2**24 + 1)],
    "bounds": lambda x, y: [x.maximum(y), x.minimum(y), x.clamp(-0.1, 0.3), x.clamp(1, -1), x.clamp(min=y), x.relu()],
    "comparisons": lambda x, y: [x < y, x > y, x <= y, x >= y, x == y, x > 0.1, x <= 0.1, x == 0.1],
    "booleans": lambda x, y: [~(x > 0), x.logical_and(y), (x > 0) + (y > 0), (x > 0) * (y > 0), x * (y > 0), x.bool().float()],
    "selection": lambda x, y: [torch.where(x > y, x, y), torch.where(y > 0, x, 0.0), x.masked_fill(y > 0, -1e9)],
    "constants": lambda x, y: [torch.zeros(3).add_(1), torch.zeros_like(x), x.new_zeros(2), torch.ones_like(x > 0)],
    "stacks": lambda x, y: [torch.stack([x, x > 0], -1), torch.ops.aten.select_backward(x, [len(x), 3, x.shape[1]], 1, -1)],
    "in place": update_in_place,
}
UNTRANSLATED = {
    "alpha": lambda x: x.add(x, alpha=3),
    "rounding": lambda x: x.div(3, rounding_mode="floor"),
    "cube": lambda x: x**3,
    "tensor exponent": lambda x: x**x,
    "tensor base": lambda x: 2**x,
    "out": lambda x: torch.neg(x, out=torch.empty_like(x)),
    "float64": lambda x: x.double() / 3,
    "int64": lambda x: x.long() + 2**40 + 1,
    "complex": lambda x: x * 1j,
    "empty": lambda x: x[:0] + 1,
    "large": lambda x: x[0, 0].expand(MAX_ELEMENT_COUNT + 1) + 1,
}


def sample_values(seed):
    """Half are special. The odd width reaches both the vector and the scalar part of a loop."""
    generator = torch.Generator().manual_seed(seed)
    normal, indices = torch.randn(24, 37, generator=generator), torch.randint(18, (24, 37), generator=generator)
    return torch.where(indices < 9, SPECIAL_VALUES[indices % 9], normal)


def record(function, *inputs):
    with Recording() as recording:
        outputs = function(*inputs)
    assert not recording.obstacle
    return recording.steps, outputs


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TRANSLATED)
def test_a_replay_on_new_values_equals_torch(name, layout):
    x, y = sample_values(0), sample_values(1)
    inputs = LAYOUTS[layout](x, y)
    steps, outputs = record(TRANSLATED[name], *inputs)
    assert all(Assembler().add_operation(*step) for step in steps)
    program = build_program(steps, [x, y], outputs)
    for seed in (2, 4, 6):
        actual = program([sample_values(seed), sample_values(seed + 1)])
        torch.testing.assert_close(actual, TRANSLATED[name](*inputs), rtol=0, atol=0, equal_nan=True)


def test_every_translation_is_tested():
    steps, _ = record(lambda *inputs: [function(*inputs) for function in TRANSLATED.values()], *map(sample_values, (0, 1)))
    assert {step.operation.overloadpacket.__name__.removesuffix("_") for step in steps} >= TRANSLATIONS.keys()


@pytest.mark.parametrize("name", UNTRANSLATED)
def test_other_operations_stay_with_torch(name):
    steps, _ = record(UNTRANSLATED[name], sample_values(0))
    assert steps and not any(Assembler().add_operation(*step) for step in steps)
