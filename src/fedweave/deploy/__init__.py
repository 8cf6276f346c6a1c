"""Running an experiment across real sites, on Flower."""
