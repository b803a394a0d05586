"""The text of a command that was given none."""

from dataclasses import replace

from ..config import CALIBRATION_TOKENS
from ..data.text import Text
from ..errors import ASPError
from ..tasks.own_text import UNSEEN, OwnText
from ..tasks.sample_maker import SampleMaker


def text_in_place_of(option: str, own: OwnText) -> Text:
    """Return a language model's own text, to be read like a user's, or raise if the `option` is needed.

    Its seed is another than that of the text which is mixed in, so what is held out of it stays unseen.
    """
    samples = replace(own, seed=UNSEEN).samples(CALIBRATION_TOKENS)
    if not samples:
        raise cannot_write(option)
    # Reading the text adds these again.
    before, _ = SampleMaker(own.task, None).special_ids
    text = Text(
        [own.task.tokenizer.decode(sample["input_ids"][len(before) :].tolist()) for sample in samples]
    )
    text.name = "the model's own text"
    return text


def cannot_write(option: str) -> ASPError:
    """Return the error for a model that needs the text of `option`."""
    return ASPError(f"This model cannot write its own text. Give {option}: text like that which it will see.")
