"""Verbena's speed beside its peers'. Run it with `./dev bench`."""
