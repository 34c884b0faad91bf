"""Cross-validation, and the automatic choice of settings."""
