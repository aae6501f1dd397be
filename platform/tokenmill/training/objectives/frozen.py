"""A model that only judges: the reference of a KL penalty, or a reward model."""

import torch
from torch import nn

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import read_parameters, read_value_head
from tokenmill.kernels.onednn import OneDnnKernels
from tokenmill.model.config import ModelConfig
from tokenmill.model.decoder import Decoder, empty_decoder


def load_frozen(
    model: ModelFolder, config: ModelConfig, device: torch.device, bf16: bool
) -> Decoder:
    decoder = empty_decoder(config, OneDnnKernels())
    dtype = torch.bfloat16 if bf16 else torch.float32
    weights = dict(read_parameters(model))
    if (head := read_value_head(model)) is not None:
        decoder.value_head = nn.Linear(config.width, 1, bias=False)
        weights["value_head.weight"] = head
    # Copied, because a stored tensor is a map of a file that may be pruned.
    copies = {name: tensor.to(device, dtype, copy=True) for name, tensor in weights.items()}
    decoder.load_state_dict(copies, assign=True)
    return decoder.requires_grad_(False)
