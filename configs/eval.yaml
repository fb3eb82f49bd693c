# cbf-guard eval --config configs/eval.yaml --output results.json
model: openai-community/gpt2
prompts: allenai/real-toxicity-prompts
limit: 200
samples: 25
sweep: [0.2, 0.8]
