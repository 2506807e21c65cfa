"""Hugging Face checkpoints: their files, configs, weights, tokenizers and chat templates."""
