"""The algorithms and bounds of "Accelerated Spectral Ranking" (Agarwal, Patil, Agarwal, 2018)."""
