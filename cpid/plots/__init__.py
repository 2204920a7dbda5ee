"""Figures and tables, computed from run directories alone."""
