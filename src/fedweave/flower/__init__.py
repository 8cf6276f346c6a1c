"""For apps that already run on Flower."""
