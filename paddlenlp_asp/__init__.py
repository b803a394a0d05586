"""N:M sparse training for the PaddleNLP Trainer.

Names load on first use, so importing the package is quick and patches nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checkpoint.pretrained import load_pretrained
    from .errors import ASPError
    from .masks import check_sparsity, create_mask
    from .pruning.prune import prune_model
    from .training.arguments import ASPTrainingArguments
    from .training.auto import ASPAutoTrainer, ASPAutoTrainingArguments
    from .training.callback import ASPCallback
    from .training.fleet import distributed_optimizer
    from .training.optimizer import decorate
    from .training.trainer import ASPTrainer
    from .upstream.cpu import enable_cpu_parallel

__all__ = [
    "ASPAutoTrainer",
    "ASPAutoTrainingArguments",
    "ASPCallback",
    "ASPError",
    "ASPTrainer",
    "ASPTrainingArguments",
    "check_sparsity",
    "create_mask",
    "decorate",
    "distributed_optimizer",
    "enable_cpu_parallel",
    "load_pretrained",
    "prune_model",
]

_MODULES = {
    "ASPAutoTrainer": "training.auto",
    "ASPAutoTrainingArguments": "training.auto",
    "ASPCallback": "training.callback",
    "ASPError": "errors",
    "ASPTrainer": "training.trainer",
    "ASPTrainingArguments": "training.arguments",
    "check_sparsity": "masks",
    "create_mask": "masks",
    "decorate": "training.optimizer",
    "distributed_optimizer": "training.fleet",
    "enable_cpu_parallel": "upstream.cpu",
    "load_pretrained": "checkpoint.pretrained",
    "prune_model": "pruning.prune",
}
_WITHOUT_PADDLE = ("errors", "masks")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULES[name] not in _WITHOUT_PADDLE:
        from .errors import require_paddle

        require_paddle()
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
