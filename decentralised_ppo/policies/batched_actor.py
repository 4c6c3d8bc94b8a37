"""Several stock actors of one shape as a single actor, which uses another's weights in each row of its batch.

The script's own `forward` and `Player` run unchanged. Shapes: M actors, B rows, I inputs, O outputs.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class BatchedLinear(nn.Module):
    """M linear layers. An output is a weighted sum of its layer's rows in one table, so no weights are copied."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.input_indices = torch.arange(layers[0].in_features)
        self.weights = nn.Parameter(torch.cat([layer.weight.T for layer in layers]), requires_grad=False)  # [M × I, O]
        self.biases = nn.Parameter(torch.stack([layer.bias for layer in layers]), requires_grad=False)  # [M, O]

    def select_layers(self, layer_indices: Tensor) -> None:
        input_size = len(self.input_indices)
        self.table_rows = (layer_indices[:, None] * input_size + self.input_indices).flatten()  # [B × I]
        self.offsets = torch.arange(0, len(self.table_rows), input_size)  # [B]
        self.bias = self.biases[layer_indices]  # [B, O]

    def forward(self, x: Tensor) -> Tensor:
        """[B, I] to [B, O], or [1, B, I] to [1, B, O]."""
        sums = torch.embedding_bag(self.weights, self.table_rows, self.offsets, per_sample_weights=x.flatten())[0]
        return sums.add_(self.bias) if x.dim() == 2 else sums.add_(self.bias)[None]


class BatchedActor:
    """`actors` must be the stock ones for vectors, whose parameters are all in linear layers and whose buffers broadcast."""

    def __init__(self, actors: Sequence[nn.Module]) -> None:
        self.actor = copy.deepcopy(actors[0])
        self.layers: list[BatchedLinear] = []
        self.buffers: list[tuple[nn.Module, str, Tensor]] = []  # a module, a buffer's name, and its values [M, ...]
        for path, module in list(self.actor.named_modules()):
            originals = [actor.get_submodule(path) for actor in actors]
            if isinstance(module, nn.Linear):
                self.layers.append(BatchedLinear([layer for layer in originals if isinstance(layer, nn.Linear)]))
                self.actor.set_submodule(path, self.layers[-1])
            else:
                names = [name for name in module.state_dict() if "." not in name]
                self.buffers += [(module, name, torch.stack([each.get_buffer(name) for each in originals])) for name in names]

    def select_actors(self, actor_indices: Tensor) -> None:
        """Use actor `actor_indices[b]` in row b."""
        for layer in self.layers:
            layer.select_layers(actor_indices)
        for module, name, values in self.buffers:
            setattr(module, name, values[actor_indices])
