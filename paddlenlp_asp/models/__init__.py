"""Loading PaddleNLP and Hugging Face models, with their configs, tokenizers and side files."""
