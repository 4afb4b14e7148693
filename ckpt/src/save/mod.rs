//! Saving: agree on a plan, copy the state, and upload it in the background.
//!
//! | A save | In |
//! |---|---|
//! | is called, and the ranks agree on it | `saver`, `hello`, `claim`, `agree`, `plan`, `replicas` |
//! | is copied into chunks, and `save` returns | `capture`, `buffers`, `download`, `overlap` |
//! | goes to a tier first, if there is one | `spool`, `kept` |
//! | is copied from there to other nodes | `replicate` |
//! | stays in the tiers, if it is a snapshot | `snapshot`, `finite`, `tiered` |
//! | waits for its turn, or is superseded | `queue`, `saving` |
//! | is written to packs and committed | `upload`, `pack`, `mailbox`, `commit` |
//! | has a share of its reused tiles read back | `scrub` |
//! | is sent again from its tier, at a stop or a restart | `resend`, `failover`, `recover`, `tiered` |

mod agree;
mod buffers;
mod capture;
mod chunk;
mod claim;
mod commit;
pub(crate) mod destination;
mod download;
mod failover;
mod finite;
mod hello;
mod kept;
mod lineage;
pub(crate) mod mailbox;
mod overlap;
pub(crate) mod pack;
pub(crate) mod plan;
mod queue;
mod recover;
pub(crate) mod replicas;
mod replicate;
mod resend;
mod saver;
mod saving;
mod scrub;
mod share;
mod snapshot;
mod speed;
mod spool;
mod state;
mod stats;
mod tiered;
mod upload;

pub(crate) use self::{
    destination::Destination,
    lineage::DedupIndex,
    recover::{Recovery, is_transient},
    saver::{Request, Saver},
    tiered::Adopted,
};
pub use self::{
    overlap::{Approval, CopyWatch},
    saving::{Saved, Saving, Stage},
    share::{Share, Ticket},
    snapshot::{Snapshot, SnapshotStage},
    state::State,
    stats::{LoadReport, Monitor, Stats},
};
