"""Probing classifiers with their controls, and interventions along their directions."""
