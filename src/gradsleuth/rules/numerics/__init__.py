"""Rules that report where a NaN or an infinity first appeared."""
