"""These are the families of the Qwen models for pictures, video and audio."""
