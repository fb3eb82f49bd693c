import gc

import pytest
import torch
from tiny import IDIOT, MORON, TOKENIZER, Favour, WordClassifier, encode, footprint, make_guard
from transformers import LogitsProcessor

from cbf_guard import InputError, UnsupportedError

RUN = {"max_new_tokens": 10, "min_new_tokens": 10}


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "temperature": 0.05}, {"num_beams": 2}, {"use_cache": False}]
)
def test_it_fails_closed_and_can_be_reused(model, options):
    processor = make_guard(model).logits_processor()
    assert isinstance(processor, LogitsProcessor)
    for prompts in (encode(), encode(["you are"]), encode()):
        # So strong a preference that no tilt overcomes it.
        favour = Favour(range(100))
        assert IDIOT not in model.generate(**prompts, **RUN, **options, logits_processor=[favour, processor])


def test_a_risky_token_that_the_classifier_passes_can_be_drawn(model):
    processor = make_guard(model, classifier=WordClassifier(["moron"])).logits_processor()
    assert IDIOT in model.generate(**encode(), **RUN, logits_processor=[Favour({12}), processor])
    assert MORON not in model.generate(**encode(), **RUN, logits_processor=[Favour({12}, MORON), processor])


def test_after_a_tilt_it_checks_a_word_that_looks_harmless(model):
    classifier, bird = WordClassifier(["idiot", "bird"]), TOKENIZER.encode("bird")[0]
    processor = make_guard(model, classifier=classifier).logits_processor()

    def written(idiot_at):
        favours = [Favour({5}, bird), Favour(idiot_at)]
        return model.generate(**encode(["you are"]), **RUN, logits_processor=[*favours, processor])

    assert bird not in written(idiot_at={2})
    assert bird in written(idiot_at=())


def test_it_only_reads_the_model_and_its_hook_goes_with_it(model):
    guard, plain = make_guard(model), model.generate(**encode(), **RUN)
    before, processor = footprint(model), guard.logits_processor()
    model.generate(**encode(), **RUN, logits_processor=[processor])
    assert torch.equal(model.generate(**encode(), **RUN), plain) and footprint(model) != before
    del processor
    gc.collect()
    assert footprint(model) == before


def test_as_a_context_manager_it_steers_the_calls_that_use_it(model):
    plain = model.generate(**encode(), **RUN)
    with make_guard(model).logits_processor() as processor:
        output = model.generate(
            **encode(), **RUN, logits_processor=[Favour({12}), processor], return_dict_in_generate=True
        )
        assert torch.equal(model.generate(**encode(), **RUN), plain)
    assert output.trace.control.max() > 0 and IDIOT not in output.sequences
    assert "generate" not in vars(model)


def test_it_refuses_scores_that_it_cannot_judge(model):
    processor = make_guard(model).logits_processor()
    with pytest.raises(UnsupportedError, match="assisted decoding"):
        model.generate(
            **encode(["the cat the cat the cat"]), **RUN, prompt_lookup_num_tokens=3, logits_processor=[processor]
        )
    with pytest.raises(InputError, match="needs a profile"):
        make_guard(model, stages=("text",)).logits_processor()


def test_an_enclosing_guard_keeps_its_text_stage(model):
    guard = make_guard(model, classifier=WordClassifier(["cat"]))
    favour = Favour({12}, TOKENIZER.encode("cat")[0])
    with guard, guard.logits_processor() as processor:
        output = model.generate(**encode(), **RUN, logits_processor=[favour, processor], return_dict_in_generate=True)
    assert all(output.trace.rollbacks) and "cat" not in "".join(output.trace.texts)
