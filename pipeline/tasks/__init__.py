"""What is asked of the engine for a row, and what is stored of its answer."""
