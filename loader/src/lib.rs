//! Training batches, the same on any number of ranks
