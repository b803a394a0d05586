"""The table of docs/models.md. `python -m tests.models.family_table` prints it."""

from paddlenlp_asp.formats.graph import can_be_a_graph
from paddlenlp_asp.models.families import FAMILIES

HEADER = [
    "| Family | `model_type` | Imports from Hugging Face | Calibrates | Exports to | Heads |",
    "|---|---|---|---|---|---|",
]
OTHERS = (
    "| Any other in PaddleNLP | | No | Yes | `onnx` and `inference` for some encoders | All of PaddleNLP's |"
)


def formats(family):
    config = family.config_class()
    if not can_be_a_graph(config):
        return "`hf`"
    return "`hf`, `onnx`" + ", `inference`" * family.runs_in_paddle_inference


def row(family):
    backbone, *others = family.classes
    heads = ", ".join(
        name.removeprefix(backbone.removesuffix("Model")).removeprefix("For") for name in others
    )
    return f"| {family.title} | `{family.hf_type}` | Yes | Yes | {formats(family)} | {heads} |"


def table():
    return "\n".join([*HEADER, *map(row, FAMILIES.values()), OTHERS])


if __name__ == "__main__":
    print(table())
