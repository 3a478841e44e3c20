"""`ck-moe tune`: finds the fastest plans for a layer on this GPU, and writes them as a table."""
