"""Opening what earlier format versions stored. No code outside this package knows of them."""
