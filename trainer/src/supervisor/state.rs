//! What the supervisor asks of the loop that it supervises.

use std::sync::Arc;

use shardmill_ckpt::{Checkpoint, Checkpointer, LoadOptions, Saved, State};
use shardmill_loader::Loader;
use shardmill_store::Result;

use super::{
    recorder::{StepReport, Totals},
    round::Measured,
};

/// What a [`Run`](super::Run) saves and loads: a model's state, with the loader in it.
pub trait TrainingState {
    /// Calls `work` with the loader.
    fn with_loader<T>(&mut self, work: impl FnOnce(&mut Loader) -> Result<T>) -> Result<T>;

    /// Calls `work` with the whole state, or fails if that cannot be gathered.
    fn with_state<T>(&mut self, work: impl FnOnce(State<'_>) -> T) -> Result<T>;

    /// Loads the state. A rank that cannot still has to take part.
    fn load(
        &mut self,
        from: &mut Checkpointer,
        options: &LoadOptions,
    ) -> Result<Option<Arc<Checkpoint>>>;

    /// The figures that have reached the host since the last call, of the steps that were recorded
    /// as pending. They come oldest first, and with `wait` none is left out.
    fn arrived(&mut self, wait: bool) -> Result<Vec<Measured>>;

    /// Whether the loop itself waits for a save's copy before it changes the state.
    fn overlaps(&self) -> bool {
        true
    }

    /// Whether this rank's weights are free of NaN and infinity.
    fn is_finite(&mut self) -> Result<bool>;

    /// Whether the entries that hold the weights may hold infinities that do no harm, as a mask or
    /// a bound does. If not, a snapshot scans them in the background, and training does not wait.
    fn may_hold_infinities(&mut self) -> Result<bool>;

    /// Hears of a step that is kept, before its save begins.
    fn on_step(&mut self, step: &StepReport) -> Result<()>;

    /// Hears that a checkpoint is durable.
    fn on_saved(&mut self, _saved: &Saved) -> Result<()> {
        Ok(())
    }

    /// Hears that the job has finished or stopped, with its state durable.
    fn on_end(&mut self, _totals: &Totals) -> Result<()> {
        Ok(())
    }
}
