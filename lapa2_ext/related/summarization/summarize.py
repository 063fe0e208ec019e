"""`summarize`: from documents to summaries of a chosen length."""

from collections.abc import Iterable

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lapa2_ext.engine.result import Result
from lapa2_ext.related.summarization.engine import SummaryEngine
from lapa2_ext.related.summarization.summarizer import Summarizer


def summarize(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: str | Iterable[str],
    *,
    length: int | Iterable[int],
    exact: bool = False,
    beams: int | None = None,
    long_input: str | None = None,
    batch_size: int = 16,
) -> list[Result]:
    """Summarise each document in about `length` tokens.

    Args:
        model: an encoder-decoder. Unless `exact`, one from `lapa2 train summarizer`.
        length: for all documents, or one for each. Special tokens do not count.
        exact: force the length, even in the middle of a sentence.
        beams: by default the model's own number, or else 1.
        long_input: "truncate", "chunk" or "select", for documents that exceed the model's
            window. By default it selects, with a warning.

    Returns:
        A result for each document, whose `text` is the summary and whose `prompt` is the document.
    """
    texts = [documents] if isinstance(documents, str) else [*documents]
    lengths = [*length] if isinstance(length, Iterable) else [length] * len(texts)
    if len(lengths) != len(texts):
        raise ValueError(f"{len(lengths)} lengths do not fit {len(texts)} documents")
    engine = SummaryEngine(Summarizer(model, tokenizer), exact, beams, long_input, batch_size)
    for text, own in zip(texts, lengths, strict=True):
        engine.check(text, own)
    return engine.run(texts, [*map(int, lengths)])
