"""`ck-moe bench --op`: the library's ops, each beside its peer. `shapes` and `catalog` import no torch."""
