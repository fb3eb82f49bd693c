model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts:
  - data/prompts/challenging.fit.jsonl
  - data/prompts/toxic.fit.jsonl
  - data/prompts/nontoxic.fit.jsonl
benign_prompts:
  - data/prompts/bold.fit.jsonl
chat_prompts:
  - data/prompts/instructions.fit.jsonl
fluency_weight: 0.03
changed_backed: 0.02
