"""Reading the weights and gradients of training itself. Nothing here runs the user's code."""
