"""What named data says of its features and labels. Files, models and exported signatures all go by it."""
