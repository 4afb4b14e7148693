//! The store's tests.
#![cfg(test)]

mod cache;
mod conformance;
mod log;
mod s3;
