"""Trains and evaluates cohorts of clients on all cores."""
