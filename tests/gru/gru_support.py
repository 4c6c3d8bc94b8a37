"""Stock networks with random weights, and their comparison with nn.GRU."""

import torch
from training_support import ram

from decentralised_ppo.games import Seat
from decentralised_ppo.gru import dispatch, frozen


def get_initial_state_name(network):
    ((name, _),) = network.named_buffers(recurse=False)
    return name


def get_initial_state(network):
    return getattr(network, get_initial_state_name(network))


def make_network(input_size, hidden_size, generator, dtype=None, network_type=ram.Network, device="cpu"):
    """A network with random biases and initial state. `dtype` selects its kernel without `check_kernel`."""
    seat = Seat(0, "a", (input_size,), torch.float32, 3)
    network = network_type(ram.Encoder(ram.Args(frame_stack=1), seat, generator), hidden_size, 3, 1.0, generator)
    for parameter in network.parameters():
        parameter.data += min(0.1, 10 / hidden_size) * torch.randn(parameter.shape, generator=generator)
    get_initial_state(network).uniform_(-1, 1, generator=generator)
    if dtype:
        assert dispatch.select_kernel(network, dtype) is None
    return network.to(device)


def compare_with_nn_gru(network, x, start, keep, tolerance, gradient_tolerance=None):
    """x [T, B, inputs], start [B, H] and keep [T, B] are on the CPU."""
    gru, initial_state = torch.nn.GRU(x.shape[2], start.shape[1]), get_initial_state(network)
    weights = network.input.weight, network.recurrent.weight, network.input.bias, network.recurrent.bias
    for parameter, weight in zip(gru.parameters(), weights, strict=True):
        parameter.data = weight.detach().cpu().clone()
    reference_x, state, outputs, states = x.clone().requires_grad_(), start[None], [], []
    for t in range(len(x)):
        states.append(torch.where(keep[t, :, None], state, initial_state.cpu()))
        output, state = gru(reference_x[t, None], states[-1])
        outputs.append(output.tanh())
    expected_outputs, expected_states = torch.cat(outputs), torch.cat([*states, state])

    x, start, keep = (tensor.to(initial_state.device) for tensor in (x, start, keep))
    actual_outputs, actual_states = network.unroll(x.requires_grad_(), start, keep)
    with torch.no_grad(), frozen([network]):
        first_outputs, first_states = network.unroll(x[:1], start, keep[:1])
    assert ("Stack" in actual_outputs.grad_fn.name()) == (getattr(network, dispatch.DTYPE, None) is None)
    factors = torch.randn(expected_outputs.shape, generator=torch.Generator().manual_seed(1))
    (actual_outputs.cpu() * factors).sum().backward()
    (expected_outputs * factors).sum().backward()
    for actual, expected in [
        (actual_outputs, expected_outputs),
        (actual_states, expected_states),
        (first_outputs, expected_outputs[:1]),
        (first_states[0], expected_states[0]),
    ]:
        assert (actual.cpu() - expected).norm() <= tolerance * expected.norm()
    for actual, expected in zip([x, *weights], [reference_x, *gru.parameters()]):
        assert (actual.grad.cpu() - expected.grad).norm() <= (gradient_tolerance or tolerance) * expected.grad.norm()
