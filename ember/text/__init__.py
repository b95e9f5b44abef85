"""Text: the tokenizer, sampling and stop strings. Internal."""
