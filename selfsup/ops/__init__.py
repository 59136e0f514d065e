"""Stateless maths on torch alone."""
