"""A primal-dual actor-critic for Stable-Baselines3."""
