"""A model that only judges: the reference of a KL penalty, or a reward model."""

import torch
from torch import nn

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import StoredTensors, read_parameters
from tokenmill.checkpoint.manifest import VALUE_HEAD
from tokenmill.kernels.onednn import OneDnnKernels
from tokenmill.model.config import ModelConfig
from tokenmill.model.decoder import Decoder, empty_decoder


def load_frozen(
    model: ModelFolder, config: ModelConfig, device: torch.device, bf16: bool
) -> Decoder:
    decoder, dtype = (
        empty_decoder(config, OneDnnKernels()),
        torch.bfloat16 if bf16 else torch.float32,
    )
    weights = dict(read_parameters(model))
    if (model.location / VALUE_HEAD).is_folder():
        decoder.value_head = nn.Linear(config.width, 1, bias=False)
        weights["value_head.weight"] = StoredTensors(model.location / VALUE_HEAD, "model")[
            "score.weight"
        ]
    # Copied, because a stored tensor is a map of a file that may be pruned.
    copies = {name: tensor.to(device, dtype, copy=True) for name, tensor in weights.items()}
    decoder.load_state_dict(copies, assign=True)
    return decoder.requires_grad_(False)
