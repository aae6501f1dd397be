"""Loads a decoder for kernels that pack each weight at its first use.

Until then a weight is only a map of its file. Experts are stored apart, and stacking them makes a
copy, so each layer's are stacked just for that first call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import hollow_stack, read_parameters
from tokenmill.kernels.interface import Kernels
from tokenmill.model.config import ModelConfig
from tokenmill.model.decoder import Decoder, empty_decoder


def load_for_packing(
    model: ModelFolder, config: ModelConfig, kernels: Kernels, cut: Callable[[str, Tensor], Tensor]
) -> Decoder:
    """`cut` takes a named weight to its shape under `config`."""
    latest: list[Tensor] = []

    def keep_apart(experts: list[Tensor]) -> Tensor:
        latest.extend(experts)
        return hollow_stack(experts)

    weights, apart = {}, {}
    for name, tensor in read_parameters(model, keep_apart):
        weights[name], apart[name] = cut(name, tensor), [cut(name, expert) for expert in latest]
        latest.clear()
    decoder = empty_decoder(config, kernels)
    decoder.load_state_dict(weights, assign=True)
    for name, experts in apart.items():
        if experts:
            owner = decoder.get_submodule(name.rpartition(".")[0])
            _stack_for_one_call(owner, decoder.get_parameter(name), experts)
    return decoder.requires_grad_(False)


def _stack_for_one_call(owner: nn.Module, stack: Tensor, experts: list[Tensor]) -> None:
    hollow = stack.data

    def fill(*_: Any) -> None:
        stack.data = torch.stack(experts)

    def drop(*_: Any) -> None:
        stack.data = hollow
        for hook in hooks:
            hook.remove()

    hooks = [owner.register_forward_pre_hook(fill), owner.register_forward_hook(drop)]
