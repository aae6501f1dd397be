"""The part of a plan that depends on the objective: its data, its adapters and its stop token."""

import logging
import typing
from typing import TYPE_CHECKING

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.data.mixture import Mixture
from tokenmill.errors import UserError
from tokenmill.model.config import ModelConfig
from tokenmill.text.templates import turn_ending, with_chat_template
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.training.config import (
    Config,
    DataSection,
    Layer,
    LoraSection,
    TrainSection,
    reward_kind,
)
from tokenmill.training.sizing import Examples

if TYPE_CHECKING:
    from tokenmill.training.prompts import Prompts
    from tokenmill.training.rewards import Reward

log = logging.getLogger(__name__)

_UNKNOWN_LONGEST = 4096
_SAME_DIRECTION = 0.9999


def read_mixture(section: DataSection, objective: str) -> Mixture:
    if not (weights := {section.path: 1.0} if section.path else section.mix):
        raise UserError("data.path: required. Name a folder that `tokenmill data build` wrote")
    mixture = Mixture.read(weights, section.cache_gb)
    for folder, manifest, _ in mixture.sets:
        if objective in ("dpo", "reward") and not manifest.pairs:
            raise UserError(
                f"{folder} holds no chosen and rejected answers, which {objective} needs"
            )
        if objective in ("pretrain", "sft") and manifest.pairs:
            raise UserError(
                f"{folder} holds preference pairs, and {objective} would learn the rejected "
                "answers too. Build the others as chats, with --map completion=chosen"
            )
    of_chats = [one for one in mixture.sets if one.manifest.has_chats and objective != "pretrain"]
    if len(of_chats) > 1 and len({one.load_tokenizer().chat_template for one in of_chats}) > 1:
        raise UserError(f"the chats in {mixture} have several templates: build them with one model")
    if objective == "sft" and not of_chats:
        raise UserError(f"{mixture} holds text and no chats: use the `continue` config")
    return mixture


def examples_in(data: Mixture) -> Examples:
    shards = [shard for one in data.sets for shard in one.manifest.split("train")]
    number = sum(shard.rows for shard in shards) // (1 + data.sets[0].manifest.pairs)
    longest = max(max(one.manifest.lengths, default=_UNKNOWN_LONGEST) for one in data.sets)
    return Examples(number, longest, sum(shard.tokens for shard in shards) / max(number, 1))


def plan_prompts(config: Config, source: ModelFolder) -> tuple["Prompts", "Reward", Examples]:
    from tokenmill.training.prompts import Prompts
    from tokenmill.training.rewards import Reward

    train, tokenizer = config.train, with_chat_template(source.tokenizer)
    reward = Reward.named(train.reward, tokenizer)
    length = train.sequence_length or source.config.context
    if reward.model:
        length = min(length, ModelFolder.open(reward.model).config.context)
    graded = reward_kind(train.reward or "") == "scorer"
    prompts = Prompts.read(config.data, tokenizer, graded, length - train.reply_tokens)
    lengths = [len(p.ids) + train.reply_tokens for p in (*prompts.train, *prompts.validation)]
    return prompts, reward, Examples(len(prompts.train), max(lengths), sum(lengths) / len(lengths))


def warn_of_cuts(data: object, length: int) -> None:
    """A manifest counts rows by powers of two."""
    sets = data.sets if isinstance(data, Mixture) else []
    if rows := sum(n for one in sets for most, n in one.manifest.lengths.items() if most > length):
        log.warning("Up to %d rows have over %d tokens, and will lose their ends", rows, length)


def resolve_lora(lora: LoraSection, model: ModelConfig, base: ModelConfig | None) -> LoraSection:
    if model != base:
        raise UserError("an adapter cannot change its base's context or RoPE: remove model.lora")
    absent = ("gate", "up", "down") if model.experts else () if model.gated_mlp else ("gate",)
    layers = [layer for layer in typing.get_args(Layer) if layer not in absent]
    if others := set(lora.targets) - set(layers):
        raise UserError(f"model.lora.targets: {min(others)} is not among {', '.join(layers)}")
    targets = [layer for layer in layers if layer in (lora.targets or layers)]
    return LoraSection(rank=lora.rank, alpha=lora.alpha or 2 * lora.rank, targets=targets)


def checked_ending(
    source: ModelFolder, tokenizer: Tokenizer, train: TrainSection, lora: bool
) -> int:
    """The token that will end the tuned model's turns."""
    own = with_chat_template(source.tokenizer).chat_template
    if train.objective != "sft" and tokenizer.chat_template != own:
        raise UserError(
            "the shards were made with another chat template than model.init has: "
            f"build them again with --tokenizer {source.source}"
        )
    if (ending := turn_ending(tokenizer)) is None:
        raise UserError(
            "the chat template ends an answer with no special token, so none would stop"
        )
    if lora and train.objective == "sft" and _is_untrained(source, ending):
        raise UserError(
            f"{source.source} was never trained on {tokenizer.special_tokens[ending]}, which ends "
            "a turn, and LoRA leaves the output head as it is: remove model.lora"
        )
    return ending


def _is_untrained(model: ModelFolder, token: int) -> bool:
    """Tokens that never occur all get the same updates, so the head cannot tell them apart."""
    import torch

    from tokenmill.checkpoint.load import hollow_stack, read_parameters

    name = "embedding.weight" if model.config.tie_head else "head.weight"
    head = next(tensor for own, tensor in read_parameters(model, hollow_stack) if own == name)
    likeness = [
        torch.cosine_similarity(rows.float(), head[token].float()) for rows in head.split(4096)
    ]
    return int((torch.cat(likeness) > _SAME_DIRECTION).sum()) > 1
