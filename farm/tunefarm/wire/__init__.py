"""Core values to protobuf and back, and the channel that carries them."""
