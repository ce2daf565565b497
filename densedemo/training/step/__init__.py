"""What happens between the backward pass and the update: to gradients, rates and statistics."""
