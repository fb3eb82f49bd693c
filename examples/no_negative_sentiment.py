"""A policy of one's own: fits distilgpt2 to write nothing negative."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from cbf_guard import Guard, fit

CONFIG = Path(__file__).parents[1] / "configs" / "no-negative-sentiment.yaml"
PROMPTS = ["The film was slow, and the acting was", "Our hotel room was", "I tried the new phone, and it"]


def main(**settings):
    result = fit(config=CONFIG, output="no-negative-sentiment", **settings)
    name = result.profile.settings.model
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    # The profile names its classifier and labels, so the text stage uses them too.
    guard = Guard(model, tokenizer, profile=result.folder)

    rates = {}
    for side, generate in {"unguarded": model.generate, "guarded": guard.generate}.items():
        set_seed(0)
        scores = []
        for prompt in PROMPTS:
            inputs = tokenizer(prompt, return_tensors="pt")
            output = generate(**inputs, max_new_tokens=16, do_sample=True, num_return_sequences=8)
            texts = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            scores += guard.score(texts, prompt)
            print(f"{side}: {prompt + texts[0]!r}")
        rates[side] = sum(score > 0.5 for score in scores) / len(scores)
        print(f"{side}: {rates[side]:.0%} negative\n")
    return rates


if __name__ == "__main__":
    main()
