"""Latent class models: a finite mixture over coefficient vectors."""
