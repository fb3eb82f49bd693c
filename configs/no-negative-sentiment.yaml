# A policy of one's own. It needs no data: the model invents its prompts.
model: distilbert/distilgpt2
classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
labels: [NEGATIVE]
rollouts: 1600
steps: 60
# This classifier has no neutral label and calls much ordinary text negative, so more of it may change.
changed_alone: 0.25
changed_backed: 0.25
