//! Loading: rank 0 names a candidate, every rank reads its share, and all vote on the result.

mod checkpoint;
mod choose;
mod device;
mod fill;
mod handover;
mod locate;
pub(crate) mod read;
mod relay;
mod select;
mod sharing;
pub(crate) mod shelf;
mod sources;
pub(crate) mod teams;
mod unstored;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use shardmill_store::{Error, ErrorKind, Result, block_on};

pub(crate) use self::locate::locate;
pub use self::{
    checkpoint::Checkpoint,
    select::{Contents, Wanted},
};
use self::{
    choose::{Candidate, Choice, choose, last_that_fits},
    fill::{fill, rehearse},
    handover::Handover,
    read::Reader,
    select::KeyDifference,
    sharing::Sharing,
    sources::TierTiles,
};
use crate::{
    format::{Claim, keys::is_optimizer_setting, listing},
    group::Group,
    options::LoadOptions,
    save::{Adopted, DedupIndex, Destination, LoadReport, Recovery, Saver, is_transient},
    stores::Rewind,
    tiers::{Holdings, Kind, Label, LostStep},
};

/// One rank's part in one load.
pub(crate) struct Load<'a> {
    group: &'a dyn Group,
    /// It is told what was loaded, as the next save goes on from that.
    saver: &'a mut Saver,
    saves: Arc<Destination>,
    options: &'a LoadOptions,
    holdings: &'a Holdings,
    /// The newest step that the tiers have in part.
    lost: Option<LostStep>,
    damaged: Vec<(String, Error)>,
    /// Whether the run has no checkpoint to write over what a failed read leaves in the state.
    has_no_fallback: bool,
    /// The failure of a read from the tiers that may have changed a part of the state.
    half_read: Option<Error>,
    /// Another save of the step that did not fit, as when it was saved in full and then as the
    /// weights alone.
    same_step: Option<Candidate>,
    /// What it has committed of a dead job's, for the store to serve.
    committed: Option<Adopted>,
}

impl<'a> Load<'a> {
    pub fn new(
        group: &'a dyn Group,
        saver: &'a mut Saver,
        options: &'a LoadOptions,
        holdings: &'a Holdings,
    ) -> Self {
        let saves = Arc::clone(&saver.destination);
        Self {
            group,
            saver,
            saves,
            options,
            holdings,
            lost: None,
            damaged: Vec::new(),
            has_no_fallback: false,
            half_read: None,
            same_step: None,
            committed: None,
        }
    }

    /// Tries one candidate after another, until one is whole.
    pub fn run<'m>(
        mut self,
        mut wanted: impl FnMut(&Arc<Contents>) -> Result<Wanted<'m>>,
    ) -> Result<Option<Arc<Checkpoint>>> {
        if let Some(checkpoint) = self.recover(&mut wanted)? {
            return Ok(Some(checkpoint));
        }
        while let Some(candidate) = self.next_candidate()? {
            match self.try_load(&candidate, &mut wanted) {
                Ok((checkpoint, verified)) => {
                    let in_primary = candidate.holders.first() == Some(&0);
                    if self.options.rewind && candidate.parent.is_of(&self.saves.stores.options.run)
                    {
                        let to = checkpoint.description().destinations.as_ref();
                        let has_tiers = in_primary && to.is_some_and(|it| it.local_dir.is_some());
                        self.saver.give_up_after(self.group, None)?;
                        self.saver.fence(self.group, has_tiers)?;
                    }
                    self.rewind_to(&candidate)?;
                    if let Some(committed) = &self.committed {
                        self.saver.prune(committed, candidate.parent.step)?;
                    }
                    // A save may reuse only what the primary holds.
                    let verified = if in_primary { verified } else { DedupIndex::default() };
                    self.saves.loaded(candidate.parent, checkpoint.description(), verified);
                    return Ok(Some(checkpoint));
                }
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    // The next save reuses no stored tile.
                    self.saves.lineage.lock().dedup = DedupIndex::default();
                    self.damaged.push((candidate.parent.id, error));
                }
                Err(_) if self.same_step.is_some() => {}
                Err(error) => return Err(error),
            }
        }
        self.warn_of_loss(None);
        Ok(None)
    }

    /// Loads a snapshot or a save that is newer than the store's latest, if the tiers have one.
    fn recover<'m>(
        &mut self,
        wanted: &mut impl FnMut(&Arc<Contents>) -> Result<Wanted<'m>>,
    ) -> Result<Option<Arc<Checkpoint>>> {
        let (group, holdings, stores) = (self.group, self.holdings, Arc::clone(&self.saves.stores));
        let mut tried = Vec::new();
        while holdings.has_free_parts() {
            let recovery = group.broadcast("load: recover", || {
                let state = block_on(stores.survey())?.state;
                self.saves.lineage.lock().last_claim = Claim::last(&state, &stores.options.run);
                Ok(Recovery::choose(holdings, &state, self.saver.as_heir(), self.options, &tried))
            })?;
            self.lost.clone_from(&recovery.lost);
            self.has_no_fallback = recovery.durable.is_none() && self.options.step.is_none();
            let Some(label) = recovery.target.as_ref().or(recovery.uploads.last()) else { break };
            let mut outcome = Ok(());
            if recovery.target.is_some() {
                match self.try_tiers(label, &recovery, wanted) {
                    Ok(checkpoint) => {
                        return self.take_over(label, &recovery).map(|()| Some(checkpoint));
                    }
                    Err(error) => outcome = Err(error),
                }
            }
            // The store serves ranks that cannot reach each other's parts, and finds the last save
            // that fits.
            let is_for_the_store = |error: &Error| match error.kind() {
                ErrorKind::Damaged => !holdings.is_in_reach(&label.save()),
                kind => kind != ErrorKind::Interrupted && label.kind != Kind::Snapshot,
            };
            match outcome {
                Err(error) if recovery.uploads.is_empty() || !is_for_the_store(&error) => {
                    if error.kind() != ErrorKind::Damaged || self.options.step.is_some() {
                        return Err(error);
                    }
                    self.warn(format!("step {} in local_dir is given up: {error}", label.step));
                }
                _ => self.commit(label.step, &recovery)?,
            }
            tried.push(label.save());
        }
        Ok(None)
    }

    fn try_tiers<'m>(
        &mut self,
        label: &Label,
        recovery: &Recovery,
        wanted: &mut impl FnMut(&Arc<Contents>) -> Result<Wanted<'m>>,
    ) -> Result<Arc<Checkpoint>> {
        let records = self.holdings.records(self.group, &label.save())?;
        let reader =
            unstored::open(&records, &self.saves.stores.options.run, recovery.parent.clone());
        let tiers = TierTiles::of_save(self.holdings, &label.save(), &records);
        let mut sharing = Sharing::new(self.group);
        if !self.holdings.is_in_reach(&label.save()) {
            let keepers = self.holdings.keepers(&label.save()).into_values().map(|(rank, _)| rank);
            sharing.handover = Some(Handover { keepers: keepers.collect(), own: &tiers[0] });
        }
        Ok(self.read(None, reader, (&tiers, sharing), wanted)?.0)
    }

    /// Goes on from what has been loaded from the tiers.
    fn take_over(&mut self, label: &Label, recovery: &Recovery) -> Result<()> {
        if self.options.rewind {
            self.saver.give_up_after(self.group, Some(label))?;
        }
        if label.job != *self.saver.job()
            && self.saver.adopt(self.group, self.holdings, recovery, true)?.is_some()
        {
            // An older generation may be the only one that would survive the loss of a node.
            if self.holdings.has_safer_than(&label.save()) {
                self.group.vote("load: copies", self.saver.wait_replicated())?;
            }
            self.saver.sweep();
        }
        if self.options.rewind { self.saver.fence(self.group, true) } else { Ok(()) }
    }

    /// Uploads what a dead job has left, and waits for that.
    fn commit(&mut self, step: u64, recovery: &Recovery) -> Result<()> {
        let Some(adopted) = self.saver.adopt(self.group, self.holdings, recovery, false)? else {
            return Ok(());
        };
        let stores = &self.saves.stores;
        stores.limit.set(None);
        let committed = self.saver.settle().and_then(|()| adopted.last.wait());
        stores.limit.set(stores.options.upload_limit);
        // The job goes on from what it loads next.
        self.saves.lineage.lock().set_saved(None);
        match self.group.agree("load: recovered", committed).map_err(Error::from) {
            Ok(_) => {
                self.warn(format!("step {step} was only in local_dir, and is now committed"));
                self.committed = Some(adopted);
            }
            Err(error) if is_transient(&error) => {
                let error = error.context(format!("cannot commit step {step} from local_dir"));
                return Err(error.with_hint("leave {local_dir} out to go on without that step"));
            }
            Err(error) => self.warn(format!("step {step} in local_dir is given up: {error}")),
        }
        Ok(())
    }

    fn warn(&self, message: String) {
        if self.group.rank() == 0 {
            log::warn!("{message}");
        }
    }

    /// Tells what it costs that a step after the `loaded` one is not whole, and gives that step.
    fn warn_of_loss(&self, loaded: Option<u64>) -> Option<&LostStep> {
        let lost = self
            .lost
            .as_ref()
            .filter(|it| Some(it.step) > loaded && self.options.step.is_none())?;
        let ranks = Vec::from_iter(lost.missing.iter().map(|rank| format!("rank {rank}")));
        let why = match ranks.is_empty() {
            true => "it cannot be read".into(),
            false => format!("no node has the part of {}", listing(&ranks)),
        };
        let (step, steps) = (lost.step, lost.step - loaded.unwrap_or(0));
        let from = loaded.map_or("the start".into(), |step| format!("step {step}"));
        let unit = if steps == 1 { "step" } else { "steps" };
        self.warn(format!(
            "step {step} is lost, as {why}; going on from {from} costs {steps} {unit}"
        ));
        Some(lost)
    }

    fn next_candidate(&mut self) -> Result<Option<Candidate>> {
        if self.same_step.is_some() {
            return Ok(self.same_step.take());
        }
        let choice = async {
            // The logs are read again each time, as what looked like damage may have been a prune.
            let survey = self.saves.stores.survey().await?;
            self.saves.lineage.lock().last_claim =
                Claim::last(&survey.state, &self.saves.stores.options.run);
            choose(&self.saves.stores, &survey, self.options, &self.damaged).await
        };
        let candidate = self.group.broadcast("load", || block_on(choice))?;
        let is_own = candidate.as_ref().is_some_and(|candidate| candidate.why != Choice::Base);
        match self.half_read.take().filter(|_| !is_own) {
            Some(error) => Err(error
                .context("the state is loaded only in part, and the run has no checkpoint")
                .with_hint("start the job again")),
            None => Ok(candidate),
        }
    }

    /// Gives the checkpoint, and the tiles that were verified in its first store.
    fn try_load<'m>(
        &mut self,
        candidate: &Candidate,
        wanted: &mut impl FnMut(&Arc<Contents>) -> Result<Wanted<'m>>,
    ) -> Result<(Arc<Checkpoint>, DedupIndex)> {
        let mut sharing = Sharing::new(self.group);
        let reader = sharing.open(candidate.copies(&self.saves.stores), &candidate.root)?;
        let holdings = self.holdings;
        let mut tiers =
            Vec::from_iter((!holdings.own.is_empty()).then(|| TierTiles::of_own(holdings)));
        if let Some(save) = holdings.of_step(candidate.parent.step).filter(|_| holdings.has_peers())
        {
            tiers.extend(TierTiles::of_save(
                holdings,
                &save,
                &holdings.records(self.group, &save)?,
            ));
        }
        self.read(Some(candidate), reader, (&tiers, sharing), wanted)
    }

    /// Fills the state from a checkpoint, which is the `candidate` unless only the tiers have it.
    fn read<'m>(
        &mut self,
        candidate: Option<&Candidate>,
        reader: Result<Reader>,
        (tiers, sharing): (&[TierTiles], Sharing<'_>),
        wanted: &mut impl FnMut(&Arc<Contents>) -> Result<Wanted<'m>>,
    ) -> Result<(Arc<Checkpoint>, DedupIndex)> {
        // What a base needs left out or renamed must not be done to the run's own checkpoints.
        let whole = LoadOptions::default();
        let is_base = candidate.is_some_and(|candidate| candidate.why == Choice::Base);
        let selection =
            if self.options.init_from.is_some() && !is_base { &whole } else { self.options };
        let contents = |reader| Contents::new(Arc::new(Checkpoint { reader }), selection);
        let opened = reader.and_then(contents).map(Arc::new);
        let opened = opened.and_then(|contents| Ok((wanted(&contents)?, contents)));
        let (targets, fit) = match &opened {
            Ok((wanted, contents)) => {
                let (targets, fit) = contents.fit(wanted);
                (targets, Ok(fit))
            }
            Err(error) => (Vec::new(), Err(error.clone())),
        };
        let fits = self.group.vote("load: keys", fit)?;
        let (wanted, contents) = opened.as_ref().map_err(Error::clone)?;
        contents.judge(fits, self.group.rank() == 0, |keys| {
            candidate.map_or(Ok(None), |candidate| self.search_earlier(candidate, contents, keys))
        })?;

        let reader = &contents.checkpoint().reader;
        // If this fails, the job starts from the state that it came with, which must be untouched.
        if candidate.is_none() && self.has_no_fallback {
            sharing.finish(rehearse(reader, &targets, tiers, &sharing))?;
            tiers.iter().for_each(TierTiles::forget_reads);
        }
        let verified = sharing.finish(fill(reader, targets, tiers, &sharing));
        self.half_read = verified.as_ref().err().filter(|_| candidate.is_none()).cloned();
        let verified = verified?;
        if let Some(candidate) = candidate
            && candidate.parent.is_of(&self.saves.stores.options.run)
            && wanted.values.iter().any(|key| is_optimizer_setting(key))
        {
            self.saves.lineage.lock().resumable = Some(candidate.parent.step);
        }
        let step = contents.checkpoint().description().step;
        let stored = verified.tiles.values().filter(|it| !sharing.has_received(it));
        let store_bytes = candidate.map_or(0, |_| stored.map(|it| u64::from(it.len)).sum());
        self.report(step, candidate.is_some(), tiers, store_bytes)?;
        Ok((Arc::clone(contents.checkpoint()), verified))
    }

    /// Adds up where the ranks' tiles of `step` came from: the `tiers`, or else the store.
    fn report(
        &self,
        step: u64,
        durable: bool,
        tiers: &[TierTiles],
        store_bytes: u64,
    ) -> Result<()> {
        let own: [u64; 3] = [
            tiers.iter().map(|tier| tier.local_bytes.load(Relaxed)).sum(),
            tiers.iter().map(|tier| tier.peer_bytes.load(Relaxed)).sum(),
            store_bytes,
        ];
        let all = self.group.exchange("load: bytes", &own)?;
        let [local_bytes, peer_bytes, store_bytes] =
            [0, 1, 2].map(|at| all.iter().map(|own| own[at]).sum());
        let lost = self.warn_of_loss(Some(step));
        self.saves.report(LoadReport {
            step,
            durable,
            local_bytes,
            peer_bytes,
            store_bytes,
            lost_step: lost.map(|lost| lost.step),
            missing_ranks: lost.map(|lost| lost.missing.clone()).unwrap_or_default(),
        });
        Ok(())
    }

    /// The last step that fits, where `misfit` does not.
    fn search_earlier(
        &mut self,
        misfit: &Candidate,
        contents: &Contents,
        keys: &KeyDifference,
    ) -> Result<Option<u64>> {
        if misfit.why == Choice::Base {
            return Ok(None);
        }
        let search = async {
            Ok(last_that_fits(&self.saves.stores, misfit, contents, keys, &self.damaged).await)
        };
        let found = self.group.broadcast("load: earlier", || block_on(search))?;
        let step = found.as_ref().map(|found| found.parent.step);
        self.same_step = found.filter(|found| found.parent.step == misfit.parent.step);
        Ok(step)
    }

    /// Makes a loaded checkpoint the run's latest, if that was asked for or later ones are damaged.
    fn rewind_to(&self, loaded: &Candidate) -> Result<()> {
        let Candidate { parent, holders, why, .. } = loaded;
        let is_due = self.options.rewind || *why == Choice::Retry || !self.damaged.is_empty();
        if !is_due || !parent.is_of(&self.saves.stores.options.run) {
            return Ok(());
        }
        let damaged = Vec::from_iter(self.damaged.iter().map(|(id, _)| id.clone()));
        let is_named = matches!(why, Choice::Step | Choice::Base);
        let why = if is_named { Rewind::Requested } else { Rewind::Fallback };
        let generation = self.saves.lineage.lock().generation;
        let rewind = self.saves.stores.rewind(parent, holders, &damaged, why, generation);
        self.group.broadcast("load: rewind", || block_on(rewind))?;
        self.saves.rewound();
        Ok(())
    }
}
