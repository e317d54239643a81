"""Arrays of NumPy, torch and JAX behind one interface."""
