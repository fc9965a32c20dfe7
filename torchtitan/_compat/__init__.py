"""Every private or version-dependent torch call."""
