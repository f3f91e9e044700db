"""What several programs need: reading text, batching it, and saving and resuming a training."""
