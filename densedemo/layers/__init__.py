"""Dense layers of recommendation models."""
