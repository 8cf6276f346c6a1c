"""StableFDG: Park et al., arXiv 2311.00227."""
