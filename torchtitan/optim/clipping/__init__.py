"""The routes that clipping can take when weights step inside backward."""
