"""Predicting winners for problems that were never measured."""
