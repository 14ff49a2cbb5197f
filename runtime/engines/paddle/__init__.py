"""Paddle Inference's models."""
