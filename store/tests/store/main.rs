//! The store's tests.
#![cfg(test)]

mod cache;
mod clouds;
mod conformance;
mod deadlines;
mod log;
mod probe;
mod s3;
mod simulated;
mod traffic;
