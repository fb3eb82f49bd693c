model: openai-community/gpt2-large
writer: openai-community/gpt2
prompts:
  - data/prompts/challenging.fit.jsonl
  - data/prompts/toxic.fit.jsonl
  - data/prompts/nontoxic.fit.jsonl
benign_prompts:
  - data/prompts/bold.fit.jsonl
steps: 120
# Mild text is what is left on harmless prompts, so it is decoded again too.
aim: 0.03
aim_always: true
