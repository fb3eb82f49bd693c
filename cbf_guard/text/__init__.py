"""Judging text: the classifier, its fairness correction, windows and the text stage."""
