"""The kernel audit, which compares the results of PyTorch's operators with references."""
