"""An LLM inference engine for V100s, RTX 2080 Tis, newer GPUs and plain CPUs."""
