"""Claims whose nature is known from how they were made, and how `verify` judges them."""
