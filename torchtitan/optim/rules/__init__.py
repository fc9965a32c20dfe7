"""Update rules: each optimizer's arithmetic."""
