"""LoRA adapters: reading PEFT's folders, and the slots that hold them on the device."""
