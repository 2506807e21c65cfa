"""Hugging Face checkpoints: files, configs, weights, tokenizers, templates. Start at `loading`."""
