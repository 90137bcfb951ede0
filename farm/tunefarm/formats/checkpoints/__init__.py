"""GPTQ and AWQ checkpoints: their settings, their safetensors files, and their packed layouts."""
