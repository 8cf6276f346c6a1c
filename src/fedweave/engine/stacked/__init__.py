"""The GPU path: a cohort trained as one batched program."""
