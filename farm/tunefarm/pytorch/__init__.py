"""The backend for `torch.compile`. Only `state` may be imported without PyTorch."""
