//! The kit itself: each fault that it offers reaches the caller.

mod mount;
mod proxy;
