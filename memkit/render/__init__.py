"""Results for the terminal and the browser."""
