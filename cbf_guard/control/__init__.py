"""Control mathematics as pure tensor code that knows nothing of transformers."""
