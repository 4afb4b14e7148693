//! The training loop: it decides what happens at each step, and a [`Backend`] computes it.
//!
//! Every rank calls [`train`] with the same [`Options`]. The loop resumes from the run's latest
//! checkpoint, takes batches from the loader, sets the learning rate and the random seed of each
//! step, saves behind the steps, and tells an observer of each [`Event`]. It keeps a ledger, from
//! which [`status`], [`Report`], [`blame`] and [`replay`] tell what has happened.
//!
//! `docs/train.md` and `docs/runs.md` are the manual.
//!
//! ```
//! use std::sync::Arc;
//!
//! use shardmill_ckpt::{Contents, Group, Solo, State, Wanted};
//! use shardmill_loader::Batch;
//! use shardmill_store::Result;
//! use shardmill_trainer::{
//!     Architecture, Backend, Computed, Loan, Model, Options, Receiver, Step, Vocabulary, status,
//!     train,
//! };
//!
//! /// A model without weights, which takes every token to be as likely as any other.
//! #[derive(Clone, Copy, Default)]
//! struct Uniform {
//!     tokens: u64,
//! }
//!
//! impl Backend for Uniform {
//!     fn group(&self) -> Result<Box<dyn Group>> {
//!         Ok(Box::new(Solo))
//!     }
//!     fn describe(&mut self, _: &Options) -> Result<Architecture> {
//!         Ok(Architecture::default())
//!     }
//!     fn build(&mut self, vocabulary: &Vocabulary) -> Result<Model> {
//!         self.tokens = vocabulary.size;
//!         Ok(Model { config: "{}".into(), ..Model::default() })
//!     }
//!     fn distribute(&mut self) -> Result<()> {
//!         Ok(())
//!     }
//!     fn receive(&mut self) -> Result<Box<dyn Receiver + '_>> {
//!         Ok(Box::new(*self))
//!     }
//!     fn step(&mut self, batch: Batch, _: &Step) -> Result<Computed> {
//!         let loss = batch.loss_tokens as f64 * (self.tokens as f64).ln();
//!         Ok(Computed { loss, grad_norm: 0.0 })
//!     }
//!     fn lend(&mut self) -> Result<Box<dyn Loan + '_>> {
//!         Ok(Box::new(*self))
//!     }
//! }
//!
//! // A real model names its tensors here, for a save and for a load.
//! impl Loan for Uniform {
//!     fn state(&self) -> State<'_> {
//!         State::default()
//!     }
//! }
//! impl Receiver for Uniform {
//!     fn wanted(&self, _: &Arc<Contents>) -> Result<Wanted<'_>> {
//!         Ok(Wanted::default())
//!     }
//!     fn finish(&self) -> Result<()> {
//!         Ok(())
//!     }
//! }
//!
//! # let (_data, store) = shardmill_testkit::scratch();
//! # shardmill_testkit::write_dataset(&store, 100, &vec![vec![7; 999]; 9], Default::default());
//! # let folder = tempfile::tempdir().unwrap();
//! # let (data, run_dir) = (store.location(), folder.path().to_str().unwrap());
//! // The second job goes on from the first one's checkpoint.
//! for (job, steps) in [(1, 3), (2, 5)] {
//!     let options = Options::new(data, "uniform", run_dir, steps);
//!     train(&options, &mut Uniform::default(), |_| Ok(()))?;
//!     let status = status(run_dir)?;
//!     assert_eq!((status.job, status.durable_step), (job, Some(steps)));
//! }
//! # Ok::<(), shardmill_store::Error>(())
//! ```

mod advice;
mod backend;
mod blame;
mod event;
mod export;
mod feed;
mod fit;
mod flags;
mod framing;
mod learner;
mod ledger;
mod options;
mod peak;
mod ranks;
mod report;
mod resume;
mod run;
mod schedule;
mod setup;
mod train;
mod validation;

pub use advice::{Advice, Supply, Workload, advise};
pub use backend::{
    Architecture, Backend, Breakdown, Computed, Loan, Model, Receiver, Step, Vocabulary,
};
pub use blame::{Blame, BlamedDocument, BlamedRow, blame};
pub use event::{Event, Start, StepReport, Totals};
pub use ledger::{State, Status, status};
pub use options::{Decay, Options};
pub use report::Report;
#[doc(hidden)]
pub use report::Table;
pub use run::{Compared, Minutes, Replay, Supervision, Verdict, Witness, request_stop};
pub use train::{replay, train};

/// The supervisor by itself, for the loops that the Python package lets users write. It may change
/// with any release.
#[doc(hidden)]
pub mod supervisor {
    pub use crate::{
        framing::{data_files, has_loss_masks},
        ranks::Stop,
        run::{Measured, Plan, Run, Trainee},
    };
}
