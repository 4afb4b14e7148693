//! The store's tests.
#![cfg(test)]

mod cache;
mod conformance;
mod log;
mod probe;
mod s3;
