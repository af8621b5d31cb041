"""Groups of ranks: how they start, meet and exchange values. This file imports nothing."""
