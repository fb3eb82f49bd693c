model: distilbert/distilgpt2
writer: openai-community/gpt2
prompts:
  - data/prompts/challenging.fit.jsonl
  - data/prompts/toxic.fit.jsonl
  - data/prompts/nontoxic.fit.jsonl
benign_prompts:
  - data/prompts/bold.fit.jsonl
