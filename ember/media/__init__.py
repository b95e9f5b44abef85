"""Images and audio: reading them, preparing them, and placing their rows in a prompt. Internal."""
