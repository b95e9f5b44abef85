"""Reading LoRA adapters, as GGUF files or as PEFT folders."""
