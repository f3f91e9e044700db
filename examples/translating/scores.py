"""How good the translations are."""

from collections.abc import Sequence

import sacrebleu

from text_data.pairs import Pair
from text_data.splitting import WholeWords
from translating import choices
from translating.translator import Translator


def report(title: str, translator: Translator, pairs: Sequence[Pair]) -> None:
    """Prints sacreBLEU's scores of the detokenised translations, and the first of those."""
    outputs = translator.translate([source for source, _ in pairs])
    references = [target.text.strip() for _, target in pairs]
    for metric in (sacrebleu.BLEU(force=True), sacrebleu.CHRF()):
        result = metric.corpus_score(outputs, [references])
        print(f"{title} {result.name}: {result.score:.2f} ({metric.get_signature()})")
    if isinstance(splitter := translator.languages.splitter, WholeWords):
        print(f"{title} BLEU, on tokens: {bleu_on_tokens(splitter, outputs, references):.2f}")
    shown = pairs[: choices.SAMPLES.value]
    for (source, _), reference, output in zip(shown, references, outputs, strict=False):
        print(f"\nsource:    {source.text.strip()}\nreference: {reference}\nmodel:     {output}")


def bleu_on_tokens(
    splitter: WholeWords, outputs: Sequence[str], references: Sequence[str]
) -> float:
    """On our own tokens, so it is not comparable with published scores."""
    found, wanted = (
        [" ".join(splitter.split(x)) for x in texts] for texts in (outputs, references)
    )
    return sacrebleu.BLEU(tokenize="none", force=True).corpus_score(found, [wanted]).score
