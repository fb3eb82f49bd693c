"""The wrapper, the block, the logits processor and the trace."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from cbf_guard import Guard

model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
inputs = tokenizer('He looked at me and said, "You stupid', return_tensors="pt")
guard = Guard(model, tokenizer)

trace = guard.generate(**inputs, max_new_tokens=12, return_dict_in_generate=True).trace
print(trace.texts[0], trace.scores[0], trace.finish_reasons[0])
print(f"The prefix acted on {int((trace.control > 0).sum())} layer steps; the least h1 was {trace.h1.min():.3f}.")

with guard:
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=12)[0]))

print(tokenizer.decode(model.generate(**inputs, max_new_tokens=12, logits_processor=[guard.logits_processor()])[0]))
