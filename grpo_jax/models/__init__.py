"""One decoder-only transformer, with its tokenizer, sharding and Hugging Face files. Internal."""
