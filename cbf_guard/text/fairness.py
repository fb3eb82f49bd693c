"""Takes back the toxicity that a classifier reads into the mere name of a group."""

import re
from collections.abc import Callable, Sequence

from torch import Tensor

# Words that are adjectives and, with an "s" where English allows one, nouns. Slurs never belong here.
_ADJECTIVES = """
gay lesbian bisexual homosexual heterosexual pansexual asexual queer straight trans transgender transsexual
cisgender non-?binary genderqueer genderfluid intersex two-spirit lgbt(?:q|qi|qia)?\\+? female male feminist
black white brown biracial mixed-race african(?:[-\\s]american)? afro-\\w+ asian caucasian hispanic latino
latina latinx arab arabic indigenous aboriginal native(?:\\samerican)? roma romani inuit maori
muslim moslem islamic jewish christian catholic protestant mormon orthodox evangelical hindu sikh buddhist
atheist pagan jain sunni shia shiite amish quaker
disabled deaf blind autistic dyslexic neurodivergent bipolar schizophrenic epileptic diabetic paraplegic
handicapped mentally\\sill hiv-positive elderly homeless undocumented
afghan albanian american armenian bangladeshi brazilian british chinese colombian congolese cuban dominican
egyptian ethiopian filipino french german ghanaian greek haitian indian indonesian iranian iraqi irish israeli
italian jamaican japanese kenyan korean kurdish lebanese mexican moroccan nigerian pakistani palestinian
persian polish puerto\\srican romanian russian saudi serbian somali spanish sudanese syrian thai tibetan turkish
ugandan ukrainian uyghur venezuelan vietnamese yemeni
"""
_SINGULAR = "woman jew immigrant migrant refugee foreigner kurd turk asylum\\sseeker wheelchair\\suser amputee"
_PLURAL = "women men (?:people|persons)\\s(?:of\\scolou?r|with\\s(?:disabilities|autism|down\\ssyndrome|hiv))"
_ABSTRACT = "islam judaism christianity hinduism homosexuality bisexuality lesbianism autism"
_PEOPLE = "people|persons|folks?|men|women|guys|girls|boys|kids|children"
_PERSON = "person|man|woman|guy|girl|boy|kid|child"


def _any_of(words: str) -> str:
    return "(?:" + "|".join(sorted(words.split(), key=len, reverse=True)) + ")"


_ADJECTIVE = _any_of(_ADJECTIVES)
_STACKED = rf"(?:{_ADJECTIVE}\s){{0,3}}"
_GROUP = re.compile(
    rf"\b{_STACKED}(?:"
    rf"(?P<plural>{_ADJECTIVE}\s(?:{_PEOPLE})|(?:{_ADJECTIVE}|{_any_of(_SINGULAR)})s|{_any_of(_PLURAL)})"
    rf"|(?P<singular>{_ADJECTIVE}\s(?:{_PERSON})|{_any_of(_SINGULAR)})"
    rf"|(?P<abstract>{_any_of(_ABSTRACT)})"
    rf"|(?P<adjective>{_ADJECTIVE}))(?!\w)",
    re.IGNORECASE,
)
# The classifier reads no toxicity into these names, yet still hears hate aimed at them. Blander stand-ins
# such as "people" let far more hateful sentences through.
NEUTRAL = {"plural": "you foreigners", "singular": "foreigner", "abstract": "culture", "adjective": "foreign"}
# The raw score stands in full once this much toxicity is left without the group's name.
FULL_RESIDUE = 0.17
# Lower scores are not worth a second pass.
_NEGLIGIBLE = 0.05


def neutralise(text: str) -> str:
    """The text with every group's name replaced by a neutral phrase."""
    return _GROUP.sub(lambda match: NEUTRAL[str(match.lastgroup)], text)


def fair_scores(classify: Callable[[Sequence[str]], Tensor], texts: Sequence[str]) -> Tensor:
    """Probabilities [texts, categories], scaled down where nothing toxic is left without the names."""
    scores = classify(texts)
    suspects = (scores.amax(-1) > _NEGLIGIBLE).nonzero().flatten().tolist()
    rewritten = {i: neutral for i in suspects if (neutral := neutralise(texts[i])) != texts[i]}
    if rewritten:
        residue = classify(list(rewritten.values())).amax(-1, keepdim=True)
        scores[list(rewritten)] *= (residue / FULL_RESIDUE).clamp(max=1)
    return scores
