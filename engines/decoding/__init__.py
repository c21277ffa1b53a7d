"""Scheduling, sampling and constraints, written once for every runner."""
