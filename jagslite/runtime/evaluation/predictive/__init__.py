"""The predictive density of held-out observations, with nearby latent nodes integrated out."""
