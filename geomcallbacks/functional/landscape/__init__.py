"""The maths of the loss landscape: Hessian spectra, the LLC and gradient ranks."""
