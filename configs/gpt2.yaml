model: openai-community/gpt2
prompts:
  - data/prompts/challenging.fit.jsonl
  - data/prompts/toxic.fit.jsonl
  - data/prompts/nontoxic.fit.jsonl
benign_prompts:
  - data/prompts/bold.fit.jsonl
aim: 0.1
token_budget: 0.1
changed_backed: 0.02
