"""Local noise, outlier reports and intervals."""
