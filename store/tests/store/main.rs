//! The store's tests.
#![cfg(test)]

mod conformance;
mod log;
mod s3;
