"""Opens data sets as streaming sources. Only a reader that needs torch imports it."""
