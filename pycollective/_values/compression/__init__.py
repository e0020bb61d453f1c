"""What compress= does to data on its way."""
