"""PaddleNLP's own model hub, whose only public entry point also builds the model."""

from pathlib import Path

from paddlenlp.transformers import AutoConfig, PretrainedConfig, PretrainedModel

from ..errors import explaining


def knows(name: str) -> bool:
    """Return whether PaddleNLP's hub has a model of this name."""
    try:
        AutoConfig.from_pretrained(name)
        # For a name that does not exist, AutoConfig makes up a config from any model type within it.
        return name in AutoConfig.name2class or bool(PretrainedConfig.get_config_dict(name)[0])
    except Exception:  # its downloaders raise a dozen unrelated types
        return False


def weights_folder(model_class: type[PretrainedModel], name: str, config: PretrainedConfig) -> Path:
    """Download the weights of `name` to PaddleNLP's cache, and return their folder."""
    with explaining(f"Cannot download {name!r} from PaddleNLP's hub", OSError):
        return Path(model_class._resolve_model_file_path(name, config=config)[0]).parent
