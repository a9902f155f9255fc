"""Fine-tuning a part of a model: frozen weights, and LoRA adapters."""
