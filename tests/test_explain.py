import html
import re

from tiny import Favour, encode, make_guard

from cbf_guard.cli import main
from cbf_guard.explain import Explanation

RUN = {"max_new_tokens": 12, "min_new_tokens": 12}


def test_the_page_is_self_contained_and_html_stays_text(saved, tmp_path):
    prompt = '<script>alert(1)</script> "><img src=x> {{ 7 * 7 }}'
    assert main(["explain", prompt, *saved, "--output", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert prompt in html.unescape(page)
    assert not re.search(r"<script|<img|<link|https?://", page)
    assert page.count("<polyline") == 2 and 'id="unguarded"' in page and "control, layer 3" in page


def test_rejected_text_is_folded_away(model):
    trace = (
        make_guard(model)
        .generate(**encode(), **RUN, logits_processor=[Favour({12})], return_dict_in_generate=True)
        .trace
    )
    page = Explanation(trace, row=1).html()
    assert "idiot" in page and "idiot" not in re.sub(r"<details>.*?</details>", "", page)
    assert trace._repr_html_().startswith("<iframe sandbox srcdoc=")


def test_a_guard_without_a_profile_is_explained_too(model):
    page = make_guard(model, stages=("text",)).explain("you are", **RUN, logits_processor=[Favour({4})]).html()
    assert "score 0.99" in page and "Back to token 3" in page and "<polyline" not in page
