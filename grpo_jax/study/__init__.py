"""Sweeps, their statistics, audit checks, figures and reports. Internal."""
