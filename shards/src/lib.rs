//! Shardmill's dataset format
