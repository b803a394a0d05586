"""What the tests of `compress` share."""

from paddlenlp_asp.data.samples import Samples
from paddlenlp_asp.data.text import Part
from tests.workflows.support import samples_of

MARKUP = "<script>alert('{{ 7 * 7 }}')</script>"


def quarters_of(text, model, start, stop):
    source = samples_of(text, model)
    return [row[0] for row in Samples(source.text.only(Part(range(start, stop))), source.task, None).rows()]
