"""What the families with experts share."""
