"""From files to batches of tokens, in an order that does not depend on the layout."""
