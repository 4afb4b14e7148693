//! JSON documents that carry their format, its version and their own checksum.
//!
//! ```text
//! {"format":"shardmill-log","version":1,"xxh3":"<body's hash xor version>","body":{...}}
//! ```

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::{Error, Hash, Result};

/// No sealed document is larger. The manifest of 100 T tokens is about a fifth of this.
pub const MAX_BYTES: u64 = 1 << 30;

/// A type that is stored as a sealed document.
pub trait Sealed: Serialize + DeserializeOwned {
    /// The name of the format.
    const FORMAT: &'static str;
    /// The newest version that this release reads.
    const VERSION: u32;

    /// The version that this one is written in.
    fn version(&self) -> u32 {
        Self::VERSION
    }

    /// Notes the version that this one was read in.
    fn set_version(&mut self, _version: u32) {}

    /// The bytes to store.
    fn seal(&self) -> Result<Bytes> {
        let failed = |error| Error::invalid(format!("cannot encode {}: {error}", Self::FORMAT));
        let body = serde_json::value::to_raw_value(self).map_err(failed)?;
        let (version, xxh3) = (self.version(), checksum(self.version(), &body));
        let envelope = Envelope { format: Self::FORMAT, version, xxh3, body: &body };
        let mut data = serde_json::to_vec(&envelope).map_err(failed)?;
        data.push(b'\n');
        Ok(data.into())
    }

    /// Checks and parses the bytes read from `url`.
    fn unseal(data: &[u8], url: &str) -> Result<Self> {
        let damaged = |error| Error::damaged(url, error);
        let envelope: Envelope = serde_json::from_slice(data).map_err(damaged)?;
        if envelope.xxh3 != checksum(envelope.version, envelope.body) {
            return Err(Error::damaged(url, "its checksum does not match"));
        }
        if envelope.format != Self::FORMAT {
            let what = format!("its format is {:?}, not {:?}", envelope.format, Self::FORMAT);
            return Err(Error::damaged(url, what));
        }
        if envelope.version > Self::VERSION {
            return Err(Error::invalid(format!(
                "{url} is in version {} of {}, and this release reads up to {}; upgrade Shardmill",
                envelope.version,
                Self::FORMAT,
                Self::VERSION
            )));
        }
        let mut body: Self = serde_json::from_str(envelope.body.get()).map_err(damaged)?;
        body.set_version(envelope.version);
        Ok(body)
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: &'a str,
    version: u32,
    xxh3: Hash,
    #[serde(borrow)]
    body: &'a RawValue,
}

/// The version is mixed in, so that a flipped bit in it reads as damage and not as a new format.
fn checksum(version: u32, body: &RawValue) -> Hash {
    Hash(Hash::of(body.get().as_bytes()).0 ^ u128::from(version))
}
