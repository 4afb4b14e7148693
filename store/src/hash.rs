//! The hashes and ids that the stored formats use.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use twox_hash::{XxHash3_64, XxHash3_128};

/// An xxh3-128 hash. In JSON it is 32 hexadecimal digits, as `xxhsum -H2` prints it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Hash(pub u128);

impl Hash {
    /// The hash of `data`.
    pub fn of(data: &[u8]) -> Self {
        Self(XxHash3_128::oneshot(data))
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Debug for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Hash {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.to_le_bytes().serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let digits = String::deserialize(deserializer)?;
            u128::from_str_radix(&digits, 16).map(Self).map_err(de::Error::custom)
        } else {
            <[u8; 16]>::deserialize(deserializer).map(|bytes| Self(u128::from_le_bytes(bytes)))
        }
    }
}

/// Computes a [`struct@Hash`] piece by piece.
#[derive(Default)]
pub struct Hasher(XxHash3_128);

impl Hasher {
    /// Adds the next bytes.
    pub fn update(&mut self, data: &[u8]) {
        self.0.write(data);
    }

    /// The hash of all bytes so far.
    pub fn finish(&self) -> Hash {
        Hash(self.0.finish_128())
    }
}

/// The xxh3-64 hash of `data` with `seed`.
#[inline]
pub fn checksum(seed: u64, data: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(seed, data)
}

/// Sixteen hexadecimal digits from the operating system's randomness, so a forked child differs.
pub fn unique_id() -> String {
    format!("{:016x}", checksum(0, uuid::Uuid::new_v4().as_bytes()))
}
