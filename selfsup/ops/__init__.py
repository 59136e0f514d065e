"""Stateless tensor functions: objectives, collectives, schedules and precision."""
