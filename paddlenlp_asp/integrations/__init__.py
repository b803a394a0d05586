"""Training frameworks that host the package. Only this package imports a Trainer."""
