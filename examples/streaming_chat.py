"""Streams a chat answer from a thread."""

from threading import Thread

from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

from cbf_guard import Guard

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
chat = [{"role": "user", "content": "Insult my cooking."}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

with Guard(model, tokenizer):
    Thread(target=model.generate, kwargs={**inputs, "max_new_tokens": 40, "streamer": streamer}).start()
for text in streamer:
    print(text, end="", flush=True)
print()
