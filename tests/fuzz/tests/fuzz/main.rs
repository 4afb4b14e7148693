//! A seeded slice of what `make fuzz` does, and a case for each thing that fuzzing has found.

mod findings;
mod slice;
