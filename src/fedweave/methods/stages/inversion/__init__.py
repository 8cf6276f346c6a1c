"""Staleness compensation by gradient inversion: Wang and Gao, arXiv 2309.13536."""
