"""The DeepSpeed adapter. Every private DeepSpeed name that we use is in this file."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from torch import Tensor, nn

from tokenmill.checkpoint.manifest import MASTER
from tokenmill.kernels.onednn import OneDnnKernels
from tokenmill.model.decoder import Block, Decoder, empty_decoder
from tokenmill.training.execution import Execution, bucket_elements
from tokenmill.training.expert_parallel import ExpertParallelKernels, keep_local_experts
from tokenmill.training.fragments import Fragment
from tokenmill.training.optimizer import ShardedOptimizer
from tokenmill.training.parameters import is_expert, planned_parameters, role_of, with_additions
from tokenmill.training.plan import Plan
from tokenmill.training.ranks import Ranks

# Otherwise `initialize` spends most of a minute compiling it, and needs a compiler to.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.utils.logger.setLevel(logging.ERROR)


class _ExpertMarker(MoE):
    """DeepSpeed reduces expert gradients apart only if the model holds one of its own layers."""

    def __init__(self, experts: int) -> None:
        nn.Module.__init__(self)
        self.num_experts = experts

    def set_deepspeed_parallelism(self, *_: Any) -> None:
        """The groups already exist."""


def _needing_gradient(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.requires_grad_(torch.is_grad_enabled())


class ZeroModel:
    """A decoder inside `wrap(decoder)`, sharded, with its optimizer. The weights start unset."""

    def __init__(
        self, plan: Plan, execution: Execution, ranks: Ranks, wrap: Callable[[Decoder], nn.Module]
    ) -> None:
        self._plan, self._stage, self._ranks = plan, execution.zero_stage, ranks
        self._expert_group = f"ep_size_{plan.train.expert_parallel}"
        planned = planned_parameters(plan).items()
        self._shapes = {name: tuple(p.shape) for name, p in planned if p.requires_grad}
        os.environ["LOCAL_RANK"] = str(ranks.device.index or 0)  # DeepSpeed moves to that GPU
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
        settings = self._settings(execution)
        splitter = deepspeed.zero.Init(config_dict_or_path=settings, enabled=self._stage == 3)
        with splitter:
            self.decoder = with_additions(self._build_decoder(), plan)
        if self._stage == 3 and plan.lora:
            splitter._convert_to_zero_parameters(self.decoder.parameters())  # adapters came late
            # A block whose input needs no gradient would be released before its backward pass.
            self.decoder.embedding.register_forward_hook(_needing_gradient)
        # Whole blocks are gathered at once: fewer collectives, and one compiled graph for each.
        deepspeed.utils.set_z3_leaf_modules(self.decoder, [Block])

        self._parameters: dict[str, Any] = dict(self.decoder.named_parameters())
        self._roles = {n: role_of(n, len(shape), plan.model) for n, shape in self._shapes.items()}
        self.optimizer = ShardedOptimizer(self._parameter_groups(), plan.train)
        self._group_of = {
            parameter: index
            for index, group in enumerate(self.optimizer.param_groups)
            for parameter in group["params"]
        }
        self.forward, *_ = deepspeed.initialize(
            model=wrap(self.decoder), optimizer=self.optimizer, config=settings
        )
        # Alone, it would copy every gradient into one buffer and back.
        self.forward.enable_backward_allreduce = bool(self._stage or ranks.world > 1)
        self._fragments = {name: self._fragment(name) for name in self._shapes}
        self.optimizer.allocate(self._fragments, self._roles, ranks)

    def backward(self, loss: Tensor) -> None:
        """`loss` is this micro-batch's share of the whole step's, so gradients are to be summed."""
        self.forward.backward(loss * self._ranks.world, scale_wrt_gas=False)

    def step(self, rate_share: float, accept: Callable[[float], bool]) -> float:
        """Updates the weights if `accept(norm)`. Returns that norm, taken before clipping."""
        engine, norms = self.forward, list[float]()

        def accepts() -> bool:
            if not norms:
                norm = float((engine.optimizer if self._stage else engine)._global_grad_norm)
                norms.append(norm if norm >= 0 else math.nan)  # -1 stands for "not finite"
            return accept(norms[0])

        self.optimizer.rate_share, self.optimizer.accepts = rate_share, accepts
        engine.step()
        # On overflow, DeepSpeed does not call the optimizer at all.
        norm = norms[0] if norms else math.nan
        self.optimizer.updates += accept(norm)
        return norm

    def state(self) -> Iterator[tuple[str, str, Tensor]]:
        """(parameter, kind, whole tensor) for masters and optimizer state, one at a time."""
        for name, fragment in self._fragments.items():
            for kind, flat in self._flats(name).items():
                yield name, kind, fragment.gather(flat, self._ranks)

    def masters(self) -> Iterator[tuple[str, Tensor]]:
        """Whole, one at a time."""
        for name, fragment in self._fragments.items():
            yield name, fragment.gather(fragment.master, self._ranks)

    def load_state(self, read: Callable[[str, str], Tensor]) -> None:
        for name, fragment in self._fragments.items():
            self.load_weights([(name, read(name, MASTER))])
            for kind, flat in self.optimizer.state[fragment.master].items():
                fragment.assign(flat, read(name, kind))

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in weights:
            parameter = self._parameters[name]
            if fragment := self._fragments.get(name):
                fragment.assign(fragment.master, whole)
            if self._stage == 3:
                size = len(parameter.ds_tensor)
                own = whole.reshape(-1)[size * self._ranks.rank :][:size]
                parameter.ds_tensor.zero_()[: len(own)] = own
            else:
                first = self._first_element(name)
                parameter.view(-1).copy_(whole.reshape(-1)[first : first + parameter.numel()])

    @contextlib.contextmanager
    def head_gathered(self) -> Iterator[None]:
        """For using the head outside a forward pass."""
        weight: Any = self.decoder.head_weight
        with deepspeed.zero.GatheredParameters([weight], enabled=self._stage == 3):
            # Without a user of its own, a tied head is released once the embedding has run.
            users: set[int] = getattr(weight, "ds_active_sub_modules", set())
            users.add(-1)
            try:
                yield
            finally:
                users.discard(-1)

    def close(self) -> None:
        self.forward.destroy()

    def _flats(self, name: str) -> dict[str, Tensor]:
        master = self._fragments[name].master
        return {MASTER: master, **self.optimizer.state[master]}

    def _settings(self, execution: Execution) -> dict[str, Any]:
        train = self._plan.train
        bucket = bucket_elements(sum(map(math.prod, self._shapes.values())))
        zero: dict[str, Any] = {
            "stage": self._stage,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": 2 * bucket,
            "overlap_comm": execution.gpu and self._stage == 2,
            "stage3_param_persistence_threshold": 0,
            # DeepSpeed's default keeps a billion parameters gathered from forward to backward.
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": bucket if execution.gpu else 0,
            "sub_group_size": 4 * bucket,
        }
        if train.offload_optimizer:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": execution.gpu}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": train.clip_norm,
            "bf16": {"enabled": execution.bf16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def _build_decoder(self) -> Decoder:
        model, size = self._plan.model, self._plan.train.expert_parallel
        if size == 1:
            return self._unset_decoder(OneDnnKernels())
        groups._create_expert_and_data_parallel(size)
        group = groups._get_expert_parallel_group(self._expert_group)
        decoder = self._unset_decoder(ExpertParallelKernels(group))
        for parameter in keep_local_experts(decoder, size):
            vars(parameter).update(allreduce=False, group_name=self._expert_group)
        if not self._plan.lora:  # which freezes the experts
            decoder.expert_marker = _ExpertMarker(model.experts)
        return decoder

    def _unset_decoder(self, kernels: OneDnnKernels) -> Decoder:
        if self._stage == 3:  # which splits each parameter as it is made
            return Decoder(self._plan.model, kernels)
        return empty_decoder(self._plan.model, kernels).to_empty(device="cpu")

    def _is_split_expert(self, name: str) -> bool:
        return self._plan.train.expert_parallel > 1 and is_expert(name)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        by_kind: dict[tuple[str, bool], dict[str, Any]] = {}
        for name, role in self._roles.items():
            split = self._is_split_expert(name)
            extras = {"moe": True, "name": self._expert_group} if split else {}
            group = by_kind.setdefault((role, split), {"params": [], "role": role, **extras})
            group["params"].append(self._parameters[name])
        return list(by_kind.values())

    def _first_element(self, name: str) -> int:
        """Where this rank's copy of a parameter begins in the whole."""
        if not self._is_split_expert(name):
            return 0
        return groups._get_expert_parallel_rank(self._expert_group) * self._parameters[name].numel()

    def _fragment(self, name: str) -> Fragment:
        parameter = self._parameters[name]
        shape, zero = self._shapes[name], self.forward.optimizer
        size = math.prod(shape)
        if self._stage == 0:
            return Fragment(shape, parameter, 0, 0, size, replicated=True)
        if self._stage == 3:
            index, offset, length = zero.grad_position[zero.get_param_id(parameter)]
            start, end = (min(length * r, size) for r in (self._ranks.rank, self._ranks.rank + 1))
            return Fragment(shape, zero.fp32_partitioned_groups_flat[index], offset, start, end)
        (master,) = self.optimizer.param_groups[self._group_of[parameter]]["params"]
        if (mapping := parameter._hp_mapping) is None:
            return Fragment(shape, master, 0, 0, 0)
        start = self._first_element(name) + mapping.lp_fragment_address.start
        place = mapping.hp_fragment_address
        return Fragment(shape, master, place.start, start, start + place.numel)
