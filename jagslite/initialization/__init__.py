"""Initial values: those that the user gives, and the search for the others."""
