"""Hooks for Stable-Baselines3."""
