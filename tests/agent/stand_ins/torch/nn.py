"""Loaded after `torch.cuda`, as the real one is."""
