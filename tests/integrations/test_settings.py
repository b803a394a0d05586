"""Where a run's settings come from: the flags, the callback, the command line and the checkpoint."""

from dataclasses import fields

from paddlenlp_asp import ASPTrainingArguments
from paddlenlp_asp.config import ASPConfig


def test_the_flags_are_the_fields_of_the_config():
    flags = {one.name: one.default for one in fields(ASPTrainingArguments) if one.name.startswith("asp_")}
    assert flags == {f"asp_{one.name}": one.default for one in fields(ASPConfig)}
    for name in flags:
        assert f"{name}:" in ASPTrainingArguments.__doc__
