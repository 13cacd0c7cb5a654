"""Argument checks and result types, shared by the reference and the ops."""
