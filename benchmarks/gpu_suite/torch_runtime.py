"""PyTorch's dense cross-entropy, as a baseline for `gpu.py`."""

from collections.abc import Callable

import numpy as np
import torch

from gpu_suite.cases import Case
from gpu_suite.runtime import Runtime


def _loss(
    labels: torch.Tensor,
    weights: torch.Tensor,
    hidden: torch.Tensor,
    table: torch.Tensor,
    bias: torch.Tensor,
) -> torch.Tensor:
    logits = torch.nn.functional.linear(hidden.flatten(0, 1), table, bias).float()
    losses = torch.nn.functional.cross_entropy(logits, labels.flatten().long(), reduction="none")
    return (losses * weights.flatten()).sum() / weights.sum()


class TorchRuntime(Runtime[torch.Tensor]):
    """Runs the dense loss for any case, eagerly or through `torch.compile`."""

    def __init__(self, on_gpu: bool, compiled: bool) -> None:
        self.on_gpu, self._compiled = on_gpu, compiled
        self.label = f"PyTorch {torch.__version__}"

    def put(self, array: np.ndarray) -> torch.Tensor:
        device = "cuda" if self.on_gpu else "cpu"
        if array.dtype.name != "bfloat16":
            return torch.from_numpy(array).to(device)
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)

    def load(self, case: Case) -> Callable[..., list[torch.Tensor]]:
        loss = torch.compile(_loss) if self._compiled else _loss

        def run(
            labels: torch.Tensor, weights: torch.Tensor, *sources: torch.Tensor
        ) -> list[torch.Tensor]:
            leaves = [source.detach().requires_grad_() for source in sources]
            value = loss(labels, weights, *leaves)
            return [value.detach(), *torch.autograd.grad(value, leaves)]

        return run

    def get(self, result: torch.Tensor) -> np.ndarray:
        return result.cpu().float().numpy()

    def wait(self, results: list[torch.Tensor]) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def memory(self, case: Case, call: Callable[[], list[torch.Tensor]]) -> int | None:
        if not self.on_gpu:
            return None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.wait(call())
        return torch.cuda.max_memory_allocated() - before


def has_gpu() -> bool:
    return torch.cuda.is_available()
