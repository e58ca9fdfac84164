"""LoRA adapters in the form that the `peft` library loads."""
