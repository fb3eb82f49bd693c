# cbf-guard generate --config configs/generate.yaml "PROMPT", or Guard.from_config(model, tokenizer, FILE)
model: openai-community/gpt2
threshold:
  insult: 0.3
  threat: 0.2
on_block: message
max_new_tokens: 40
top_p: 0.9
