"""What a model's layers produce: finding them, and pooling their outputs to rows."""
