"""GEMMs that each have their own M, N and K: a persistent grid walks a list of them that lies on the GPU."""
