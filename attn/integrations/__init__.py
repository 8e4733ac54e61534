"""Adapters for other libraries. Each imports its host only when it is asked for."""
