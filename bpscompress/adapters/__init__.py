"""What the adapters for Transformers, Accelerate and Lightning have in common."""
