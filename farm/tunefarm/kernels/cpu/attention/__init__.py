"""The CPU templates for fused attention, in prefill and in decoding."""
