"""Specs, values, errors, jobs, settings and the Servable. Everything else builds on these."""
