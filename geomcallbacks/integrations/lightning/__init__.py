"""Lightning's Trainer and Fabric as hosts. Nothing else reads Lightning's private names."""
