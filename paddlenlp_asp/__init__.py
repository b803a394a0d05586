"""N:M sparse training for the PaddleNLP Trainer.

Names are imported on first use, so importing the package is quick and patches nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import ASPError as ASPError
    from .integrations.paddlenlp.arguments import ASPTrainingArguments as ASPTrainingArguments
    from .integrations.paddlenlp.auto import ASPAutoTrainer as ASPAutoTrainer
    from .integrations.paddlenlp.auto import ASPAutoTrainingArguments as ASPAutoTrainingArguments
    from .integrations.paddlenlp.callback import ASPCallback as ASPCallback
    from .integrations.paddlenlp.trainer import ASPTrainer as ASPTrainer
    from .masks import check_sparsity as check_sparsity
    from .masks import create_mask as create_mask
    from .models.pretrained import load_pretrained as load_pretrained
    from .patches.cpu import enable_cpu_parallel as enable_cpu_parallel
    from .pruning.prune import prune_model as prune_model
    from .training.fleet import distributed_optimizer as distributed_optimizer
    from .training.optimizer_hook import decorate as decorate

_MODULES = {
    "ASPAutoTrainer": "integrations.paddlenlp.auto",
    "ASPAutoTrainingArguments": "integrations.paddlenlp.auto",
    "ASPCallback": "integrations.paddlenlp.callback",
    "ASPError": "errors",
    "ASPTrainer": "integrations.paddlenlp.trainer",
    "ASPTrainingArguments": "integrations.paddlenlp.arguments",
    "check_sparsity": "masks",
    "create_mask": "masks",
    "decorate": "training.optimizer_hook",
    "distributed_optimizer": "training.fleet",
    "enable_cpu_parallel": "patches.cpu",
    "load_pretrained": "models.pretrained",
    "prune_model": "pruning.prune",
}
__all__ = list(_MODULES)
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
