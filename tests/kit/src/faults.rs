//! What goes wrong on a mount or behind a proxy. `shardmill-faults` takes the same as JSON.

use serde::{Deserialize, Serialize};

/// The state of a storage system. Times are in seconds, and the default is perfect health.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    /// Decides the jitter, and which calls a rule with a share hits.
    pub seed: u64,
    /// Of each call. A read or write that goes on where one on its descriptor ended has none,
    /// since real clients read ahead and write behind.
    pub latency: f64,
    /// The share by which a call's latency may be shorter or longer.
    pub jitter: f64,
    /// Added to each call that is not a read or a write.
    pub metadata_latency: f64,
    /// Bytes a second, for reads and writes together.
    pub bandwidth: Option<f64>,
    /// When someone else takes a share of the bandwidth.
    pub neighbour: Option<Spells>,
    /// That share.
    pub neighbour_share: f64,
    /// When nothing moves.
    pub stalls: Option<Spells>,
    /// Nothing moves until this is unset.
    pub outage: bool,
    /// The first rule that hits a call decides its fate.
    pub rules: Vec<Rule>,
    /// Whether a proxy passes `If-None-Match` on. Without it, a create replaces what is there.
    pub conditional_writes: bool,
    /// The bytes that a mount's files may hold together. A write past that fails with `ENOSPC`.
    pub capacity: Option<u64>,
    /// Whether a mount has hard links.
    pub hard_links: bool,
    /// Whether a mount takes `O_DIRECT`.
    pub o_direct: bool,
    /// Whether `read` on a mount uses the page cache. `mmap` always does.
    pub page_cache: bool,
    /// How long the kernel remembers a name and its attributes.
    pub name_cache: f64,
    /// How long it remembers that a name is absent.
    pub absence_cache: f64,
    /// Whether opening a folder makes it forget the absences in it, as on NFS.
    pub close_to_open: bool,
    /// The name of a mount's filesystem, as in `fuse.rclone`. It is read once, when mounting.
    pub subtype: String,
    /// The user who seems to own a mount's files, whoever has made them.
    pub owner: Option<u32>,
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            seed: 0,
            latency: 0.0,
            jitter: 0.0,
            metadata_latency: 0.0,
            bandwidth: None,
            neighbour: None,
            neighbour_share: 0.8,
            stalls: None,
            outage: false,
            rules: Vec::new(),
            conditional_writes: true,
            capacity: None,
            hard_links: true,
            o_direct: true,
            page_cache: false,
            name_cache: 3.0,
            absence_cache: 0.0,
            close_to_open: true,
            subtype: "shardmill-faults".into(),
            owner: None,
        }
    }
}

impl Faults {
    /// The Linux NFS client with its default options, as measured on a folder that has just changed.
    pub fn nfs() -> Self {
        Self { absence_cache: 30.0, ..Self::default() }
    }

    /// Perfect health but for one rule.
    pub fn only(rule: Rule) -> Self {
        Self { rules: vec![rule], ..Self::default() }
    }
}

/// Times that come round, counted from the last change of `neighbour` or `stalls`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spells {
    /// When the first begins.
    #[serde(default)]
    pub start: f64,
    /// Of each.
    pub length: f64,
    /// From the start of one to the start of the next.
    pub period: f64,
}

impl Spells {
    /// What is left of the spell that `time` falls in.
    pub(crate) fn left(&self, time: f64) -> Option<f64> {
        let left = self.length - (time - self.start) % self.period;
        (time >= self.start && left > 0.0).then_some(left)
    }
}

/// A kind of call, with the S3 request that counts as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// A lookup, or reading or setting attributes; `HEAD`.
    Stat,
    /// Opening a file.
    Open,
    /// Making a file or a folder; starting a multipart upload.
    Create,
    /// `GET`.
    Read,
    /// `PUT`.
    Write,
    /// Of a file or a folder.
    Sync,
    /// Of a file that was written to. It can fail, but never waits.
    Close,
    /// Reading a folder; listing a prefix.
    List,
    /// A hard link; `PUT` with `If-None-Match`.
    Link,
    /// Completing a multipart upload.
    Rename,
    /// Of a file or a folder.
    Delete,
}

/// What happens to a call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// `EIO`; 500.
    Eio,
    /// `ENOSPC`; 507.
    Enospc,
    /// `EDQUOT`; 400, as MinIO reports a bucket's quota.
    Edquot,
    /// `ESTALE`; a dropped connection.
    Estale,
    /// `ENOENT`; 404.
    NotFound,
    /// `EAGAIN`; 503 `SlowDown`.
    SlowDown,
    /// A read or write moves half of its bytes.
    Short,
    /// A read comes back with one bit flipped.
    Corrupt,
    /// The call takes effect, and then reports `EIO` or loses its connection.
    LoseReply,
    /// For the proxy: the call takes effect, and its reply comes this much later.
    LateReply(f64),
    /// The call waits for as long as any rule says `hang`, and then takes effect.
    Hang,
    /// The call takes this much longer.
    Delay(f64),
}

/// An effect, and the calls that it hits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// What happens.
    pub effect: Effect,
    /// The kinds of call that match, or none for all.
    #[serde(default)]
    pub calls: Vec<Call>,
    /// A part of each path that matches.
    #[serde(default)]
    pub path: String,
    /// The share of matching calls that are hit. The default is all.
    pub share: Option<f64>,
    /// How many matching calls are still to be spared first.
    #[serde(default)]
    pub skip: u64,
    /// How many calls are still to be hit. The default has no end.
    pub times: Option<u64>,
}

impl Rule {
    /// Hits every one of `calls`.
    pub fn new(effect: Effect, calls: &[Call]) -> Self {
        Self { effect, calls: calls.into(), path: String::new(), share: None, skip: 0, times: None }
    }

    pub(crate) fn hits(&mut self, call: Call, path: &str, random: &mut fastrand::Rng) -> bool {
        if !(self.calls.is_empty() || self.calls.contains(&call)) || !path.contains(&self.path) {
            return false;
        }
        if self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        let hit = self.times != Some(0) && self.share.is_none_or(|share| random.f64() < share);
        self.times = self.times.map(|times| times - u64::from(hit));
        hit
    }
}
