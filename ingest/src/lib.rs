//! Documents to tokens to shards
