"""Find where a NaN or an infinity first appeared."""
