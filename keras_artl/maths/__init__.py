"""Pure functions: variation, trimming and robust scale."""
