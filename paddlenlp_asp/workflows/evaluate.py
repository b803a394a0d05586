"""`evaluate`: the perplexity of a language model. Its command is `eval`."""

from ..data.text import Text, TextSource
from ..errors import ASPError, warn_once
from ..models.source import Name, check_model_name
from .common import Result, workflow
from .options import Dtype, Words
from .paddle_state import using_paddle


@workflow
def evaluate(
    model: Name,
    *,
    text_file: TextSource,
    num_samples: int | None = None,
    max_seq_length: int | None = None,
    text_columns: Words | None = None,
    encoding: str | None = None,
    json: bool = False,
    device: str | None = None,
    dtype: Dtype = "float32",
) -> Result:
    """Measure the perplexity of a causal language model on a text.

    Args:
        model: The folder or the hub name of a PaddleNLP or Hugging Face model.
        text_file: Plain text, a table, chats or token ids.
        num_samples: The windows to read, from the start. Default: all.
        max_seq_length: The most tokens in a sample. Default: 512, or the model's limit if that is lower.
        text_columns: A table's column of text, or the two columns of a pair. Default: found from the header.
        encoding: The file's encoding, such as gb18030. Default: detected.
        json: Print the result as one JSON object.
        device: cpu, gpu or gpu:N. Default: a GPU if there is one.
        dtype: The type to compute in. Half precision needs a GPU. Default: float32.

    Returns:
        The `perplexity`, the mean `loss`, and the numbers of `tokens` and `windows`.
    """
    check_model_name(model)
    text = Text(text_file, encoding, text_columns)
    with using_paddle(device, dtype):
        from paddlenlp.transformers import AutoModelForCausalLM

        from ..data.samples import Samples
        from ..models.config import is_encoder, load_config
        from ..models.pretrained import load_pretrained
        from ..scoring.language_model import perplexity
        from ..tasks.generate import Generate

        config = load_config(model)
        if is_encoder(config):
            raise ASPError(
                f"{model} is a {config.model_type}, and only a causal language model has a perplexity."
            )
        network, tokenizer = load_pretrained(model, AutoModelForCausalLM, dtype=dtype)
        windows = Samples(text, Generate(network, tokenizer), max_seq_length).windows()
        result = perplexity(network, (window["input_ids"] for window in windows), num_samples)
        if result["windows"] < (num_samples or 0):
            warn_once(f"{text.name} fills only {result['windows']} of the {num_samples} windows.")
    line = "Perplexity {perplexity:,.2f} over {tokens:,} tokens in {windows:,} windows.".format(**result)
    return Result(line, json, **result)
