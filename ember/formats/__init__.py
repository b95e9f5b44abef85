"""Files: GGUF reading, conversion from safetensors, hub downloads. Internal."""
