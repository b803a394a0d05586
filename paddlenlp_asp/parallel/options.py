"""The parallel flags, parsed once and checked against each other and the number of processes."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields

from ..errors import ASPError, explaining, parse_choice

_STAGES = ("stage1", "stage2", "stage3", "offload")


def option_words(flag: str, value: object) -> list[str]:
    """Return the words of a `*_config` flag. Spaces, commas, a list and a JSON list all mean the same."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with explaining(f"{flag} starts as a JSON list, but is not one", ValueError, RecursionError):
            value = json.loads(value)
    entries = value if isinstance(value, (list, tuple, set)) else [value or ""]
    words = []
    for entry in entries:
        if not isinstance(entry, str):
            raise ASPError(f"{flag} takes option names, not {value!r}.")
        words += entry.replace(",", " ").split()
    return list(dict.fromkeys(words))


def parse_stages(value: object) -> list[str]:
    """Return the words of `sharding`, which PaddleNLP also takes as a boolean or a list of constants."""
    if isinstance(value, bool):
        return ["stage1"] if value else []
    if isinstance(value, list):
        value = [getattr(entry, "value", entry) for entry in value]
    return [parse_choice(_STAGES, "sharding", word) for word in option_words("sharding", value)]


def check_degrees(flags: Mapping[str, int], processes: int) -> None:
    """Reject degrees that the processes cannot give. PaddleNLP would drop some of them in silence."""
    names = [f"{kind}_parallel_degree" for kind in ("tensor", "pipeline", "sharding", "sep", "context")]
    degrees = {name: flags[name] for name in names if flags[name] > 1}
    if flags["sharding_degree"] > degrees.get("sharding_parallel_degree", 1):
        degrees["sharding_parallel_degree"] = flags["sharding_degree"]
    needed = math.prod(degrees.values())
    if processes % needed:
        asked = " with ".join(f"{name} {degree}" for name, degree in degrees.items())
        raise ASPError(
            f"{asked} needs a multiple of {needed} processes, and this run has {processes}. Start it with "
            "python -m paddle.distributed.launch on that many devices, or lower the degrees."
        )


@dataclass(frozen=True)
class ShardingOptions:
    """The options of `sharding_parallel_config`. Stored `training_args.bin` files name this class."""

    split_param: bool = False
    enable_stage1_allgather_overlap: bool = False
    enable_stage1_broadcast_overlap: bool = False
    enable_stage1_overlap: bool = False
    enable_stage1_tensor_fusion: bool = False
    enable_stage2_overlap: bool = False
    disable_stage1_reduce_avg: bool = False
    enable_release_grads: bool = False
    enable_fuse_optimizer_states: bool = False

    @classmethod
    def parse(cls, value: object) -> "ShardingOptions":
        """Return the options that `value` names, in any spelling that `option_words` takes."""
        known = [field.name for field in fields(cls)]
        words = option_words("sharding_parallel_config", value)
        for word in words:
            parse_choice(known, "sharding_parallel_config option", word)
        return cls(**dict.fromkeys(words, True))

    def __str__(self) -> str:
        return " ".join(name for name, chosen in vars(self).items() if chosen)

    @property
    def overlaps_forward(self) -> bool:
        """Whether weights are still on their way when the next forward pass begins."""
        stage1 = self.enable_stage1_allgather_overlap or self.enable_stage1_broadcast_overlap
        return stage1 or self.enable_stage2_overlap

    def check(self, stages: list[str], master_grad: bool) -> None:
        """Reject options that cannot run or would be ignored. `check_overlap` has the rules of overlap.

        `master_grad` is false in full precision.
        """
        for option in str(self).split():
            stage = "stage2" if "stage2" in option else "stage1"
            if stage not in stages and option != "enable_release_grads":
                raise ASPError(f"{option} needs --sharding {stage}, not {' '.join(stages) or 'no sharding'}.")
        if self.enable_fuse_optimizer_states and not self.split_param:
            raise ASPError(
                "enable_fuse_optimizer_states needs split_param: add it to --sharding_parallel_config."
            )
        if self.split_param and self.enable_stage1_tensor_fusion:
            raise ASPError(
                "split_param cannot go with enable_stage1_tensor_fusion: "
                "it fuses by itself, so remove that from --sharding_parallel_config."
            )
        if self.split_param and not master_grad:
            raise ASPError("split_param needs --amp_master_grad true, with --bf16 true or --fp16 true.")
