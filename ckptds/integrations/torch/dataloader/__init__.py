"""A replacement for `torch.utils.data.DataLoader` that resumes exactly."""
