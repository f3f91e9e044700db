"""PyTorch's loss for an output layer, on the CPU."""

import torch

from measuring.timing import Contender
from workloads.inputs import LossInputs


def linear_cross_entropy(inputs: LossInputs, chunked: bool) -> Contender:
    """Forward and backward, for a batch without padding."""
    labels = torch.from_numpy(inputs.labels.numpy()).flatten()
    sources = [torch.from_numpy(x.numpy()) for x in (inputs.hidden, inputs.table, inputs.bias)]
    options = torch.nn.LinearCrossEntropyOptions() if chunked else None

    def run() -> tuple[torch.Tensor, ...]:
        hidden, table, bias = leaves = [source.detach().requires_grad_() for source in sources]
        loss = torch.nn.functional.linear_cross_entropy(
            hidden.flatten(0, 1), table, labels, linear_bias=bias, options=options
        )
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return run
