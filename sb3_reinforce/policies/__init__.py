"""The policies: their names, one interface to evaluate them, and sampling from them."""
